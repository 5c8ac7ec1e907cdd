"""Long prompts in bounded memory: through the model's own code, a part at a time.

passes    how long a part may be, and running the parts
trial     whether a model gives the same in parts, and with our attention
"""
