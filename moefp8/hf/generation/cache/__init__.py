"""A cache at fixed addresses. It takes over from the prompt's `DynamicCache`, and hands back.

form      what the fixed form of a kind of cache layer must do, and what all forms share
keys      the form of keys and values, whole or in a window
compressed  the form of DeepSeek-V4's window and compressed entries
indexed   the same with an indexer's keys, for sparse attention
states    the form of recurrent states
whole     all layers together. A new form is one entry of its `FORMS`
index     the model's view of them, and one decoder layer's
"""
