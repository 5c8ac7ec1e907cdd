"""The ways to run the layer. A plan lists a call's launches, given its addresses."""
