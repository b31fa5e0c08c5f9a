"""What `gpu_check` needs of torch and transformers."""
