"""torch's attention kernels, registered with transformers.

span        how much of each row's fixed cache a step sees, on the device
decoding    attention of one new token, and the mask that becomes a span
shares      FlexAttention, with each head's keys shared out over the GPU
products    the same by plain products, where nothing is compiled
prompt      attention of a part of a prompt, with no matrix of scores
"""
