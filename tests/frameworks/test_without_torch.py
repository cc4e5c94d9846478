"""TensorFlow and JAX, in an environment that has no torch."""

import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

KERAS = """
import importlib.util, json, os, time
import keras, numpy, tensorflow as tf
assert importlib.util.find_spec("torch") is None
def classifier(**options):
    layers = keras.layers
    model = keras.Sequential([keras.Input((28, 28)), layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(10)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model
def pictures(count):
    draw = numpy.random.default_rng(0)
    return draw.random((count, 28, 28), "float32"), draw.integers(10, size=count)
def clock(ends): return keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))
def save(model, ends, path="own.json"):
    gaps = sorted(later - earlier for earlier, later in zip(ends, ends[1:]))
    weights = [float(w.sum()) for w in model.get_weights()]
    with open(path, "w") as file:
        json.dump({"steps": int(model.optimizer.iterations.numpy()), "step_s": gaps[len(gaps) // 2], "weights": weights}, file)
"""
FITS = {
    "arrays": ("", "*pictures(5000), batch_size=256"),
    "a stream of unknown length": ("", "tf.data.Dataset.from_tensor_slices(pictures(5000)).filter(lambda *_: True).batch(256)"),
    "several steps in each call": ("steps_per_execution=3", "*pictures(5000), batch_size=256"),
}  # fmt: skip


@pytest.mark.parametrize("name", FITS)
def test_keras(fit, no_torch, name):
    options, data = FITS[name]
    script = f"""{KERAS}
keras.utils.set_random_seed(0)
model, ends = classifier({options}), []
saving = keras.callbacks.ModelCheckpoint("model.keras")
model.fit({data}, epochs=3, validation_data=pictures(500), callbacks=[clock(ends), saving], verbose=0)
save(model, ends)
"""
    report, own = fit(script, python=no_torch)
    assert (report["steps"], report["samples"]) == (own["steps"], 15_000) == (60, 15_000)
    time_s = report["time_s"]
    assert min(time_s["graph"], time_s["eval"], time_s["checkpoint"]) > 0
    assert time_s["data"] is time_s["forward"] is time_s["backward"] is None
    assert (report["total_steps"], report["epoch"]) == (60, 3)
    if name == "arrays":
        assert report["step_s"]["p50"] == pytest.approx(own["step_s"], rel=0.25)
        assert fit(script, python=no_torch, watched=False)[1]["weights"] == own["weights"]


def test_keras_under_ray_at_two_batch_sizes(box, fit, no_torch, isolated, short_folder):
    script = f"""{KERAS}
import ray, ray.train.tensorflow
folder = os.getcwd()
def train(config):
    import gpuwatch; gpuwatch.watch(name=f"batch-{{config['batch']}}")
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model, ends = classifier(), []
    # Keras 3 fails with several workers: in its symbolic build, and in reducing scalar metrics.
    model._maybe_symbolic_build, step = lambda **_: None, model.train_step
    model.train_step = lambda data: {{name: value[None] for name, value in step(data).items()}}
    data = tf.data.Dataset.from_tensor_slices(pictures(2048)).repeat().batch(config["batch"])
    model.fit(data, epochs=2, steps_per_epoch=30, callbacks=[clock(ends)], verbose=0)
    save(model, ends, f"{{folder}}/own.json")
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=os.environ["SCRATCH"])
for batch in (64, 1024):
    ray.train.tensorflow.TensorflowTrainer(
        train, train_loop_config={{"batch": batch}}, scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=folder)).fit()
"""
    fit(script, python=no_torch, within=isolated, watched=False, SCRATCH=short_folder)
    for batch in (64, 1024):
        report = box.report(f"batch-{batch}")
        assert (report["steps"], report["samples"], len(report["ranks"])) == (60, 60 * batch, 2)
        assert report["run"]["state"] == "finished"
    compared = box.json("compare", "batch-64", "--vs", "batch-1024")
    assert compared["verdict"] == "faster" and "batch" in str(compared["differences"])


def test_jax_by_hand(fit, no_torch):
    script = """
import json, time, gpuwatch, jax, jax.numpy as jnp, numpy
gpuwatch.watch(total_steps=50)
@jax.jit
def update(weights, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(weights)
    return weights - 0.1 * gradient, loss
def source():
    for _ in range(50):
        time.sleep(0.01)  # slow
        yield numpy.ones((256, 512), "float32")
weights, ends = jnp.eye(512), []
for x in gpuwatch.batches(source()):
    weights, loss = update(weights, x)
    gpuwatch.log(loss=loss.block_until_ready())
    gpuwatch.step()
    ends.append(time.perf_counter())
gaps = sorted(later - earlier for earlier, later in zip(ends, ends[1:]))
json.dump({"step_s": gaps[len(gaps) // 2], "weights": float(weights.sum())}, open("own.json", "w"))
"""
    report, own = fit(script, python=no_torch)
    assert (report["steps"], report["samples"], report["total_steps"]) == (50, 50 * 256, 50)
    assert report["step_s"]["p50"] == pytest.approx(own["step_s"], rel=0.25)
    assert report["time_s"]["data"] >= 0.5 and report["time_s"]["forward"] == 0
    assert "host_code" not in [finding["kind"] for finding in report["findings"]]
    assert fit(script, python=no_torch, watched=False)[1]["weights"] == own["weights"]
