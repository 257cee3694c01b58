"""Decides what each step computes, and in which blocks and slots. It knows no tensors."""
