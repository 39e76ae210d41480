"""The running model: scheduler, cache, sampler and the compiled step."""
