"""Real training scripts, each with one real fault and a `--fixed` form. Read them as examples."""

SCENARIOS = {
    "slow-data": "each image is decoded pixel by pixel, in the training process",
    "worker-restarts": "short epochs, and loader workers that start again for each",
    "heavy-logging": "every weight is written to a log on every step",
    "validation": "the whole validation set is run every few steps",
    "checkpoints": "a large checkpoint is saved every few steps",
    "garbage": "gc.collect() is called on every step",
    "leak": "every batch is kept in a list, so memory grows",
    "out-of-memory": "a loss is added up with its graph, until the job dies",
    "nan": "a blank image is divided by its spread, so the loss is NaN",
    "hang": "the dataset waits for a lock that is never released",
    "image-diffusion": "latent diffusion on pictures, in fp32; p shows its operators",
    "audio-diffusion": "latent diffusion on mel spectrograms, in fp32; press p too",
}
