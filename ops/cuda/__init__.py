"""The CUDA back end. Its kernels are compiled at run time: by NVRTC for a GPU, or else for an emulator."""
