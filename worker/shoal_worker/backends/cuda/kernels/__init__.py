"""The code that runs on the GPU, in Triton. All of it also runs in Triton's interpreter."""
