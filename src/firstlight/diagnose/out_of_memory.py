"""Tells want of memory from other errors, by their text: torch raises a RuntimeError for all of them."""

_HOST_SIGNS = ("MemoryError", "Cannot allocate memory", "can't allocate memory", "std::bad_alloc")
_GPU_SIGNS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "[CUDA]: out of memory",
    "Cuda failure 2 'out of memory'",
)


def says_out_of_memory(error_text: str) -> bool:
    return any(sign in error_text for sign in _HOST_SIGNS + _GPU_SIGNS)


def says_out_of_gpu_memory(error_text: str) -> bool:
    return any(sign in error_text for sign in _GPU_SIGNS)
