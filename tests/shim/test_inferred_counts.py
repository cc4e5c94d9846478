"""With no loader, samples and tokens come from what the model is called with, or are unknown."""

import textwrap

import pytest

MODELS = """
    from torch import nn
    from itertools import cycle, islice
    def over(*models): return torch.optim.SGD([p for m in models for p in m.parameters()], lr=0.01)
    def update(loss, optimizer): optimizer.zero_grad(); loss.mean().backward(); optimizer.step()
    def ids(*shape): return torch.randint(9, shape)
    def noise(*shape): return torch.randn(shape)
    def train(net, *inputs, **named):
        optimizer = over(net)
        for _ in range(5): update(net(*inputs, **named), optimizer)
    class Text(nn.Module):
        def __init__(self, middle=None, turns=False):
            super().__init__()
            self.embed, self.middle, self.turns = nn.Embedding(9, 4), middle, turns
            self.head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 1))
        def forward(self, tokens, attention_mask=None):
            x = self.embed(tokens.t() if self.turns else tokens)
            x = self.middle(x) if self.middle else x
            return self.head(x[0] if isinstance(x, tuple) else x)
    class Does(nn.Module):
        def __init__(self, work, layer=None):
            super().__init__()
            self.work, self.layer = work, layer or nn.Linear(4, 1)
        def forward(self, *inputs, **named): return self.work(self.layer, *inputs, **named)
"""

# Each gives its samples and tokens, or the words that say why they are unknown.
LOOPS = {
    "sequences of tokens, with validation": (30, 210, """
        net = Text(); optimizer = over(net)
        for step in range(5):
            if step % 2 == 0:
                with torch.no_grad():
                    for _ in range(3): net(ids(50, 7))
            update(net(ids(6, 7)), optimizer)
    """),
    "time first, and at first as long as it is wide": (30, 6 * 31, """
        net = Text(nn.LSTM(4, 4)); optimizer = over(net)
        for length in (6, 6, 6, 10, 3): update(net(ids(length, 6)), optimizer)
    """),
    "time first, through attention": (30, 210, """
        train(Text(nn.TransformerEncoderLayer(4, 2, 8)), ids(7, 6))
    """),
    "batch first, turned inside the model": (30, 210, """
        train(Text(nn.GRU(4, 4), turns=True), ids(6, 7))
    """),
    "a mask, whose padding cannot be read": (30, None, "train(Text(), ids(6, 7), ids(6, 7))"),
    "categories, which are no tokens": (30, None, """
        train(nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 1)), ids(6, 3))
    """),
    "keywords": (30, None, """
        train(Does(lambda layer, scale, x: layer(x) * scale), scale=torch.tensor(2), x=noise(6, 4))
    """),
    "a dict": (30, 210, """
        net = Does(lambda layer, batch: layer(batch["input_ids"]), Text())
        train(net, {"weights": noise(2), "input_ids": ids(6, 7)})
    """),
    "a compiled model": (30, 210, 'train(torch.compile(Text(), backend="eager"), ids(6, 7))'),
    "a scripted model": (30, None, "train(torch.jit.script(nn.Linear(4, 1)), noise(6, 4))"),
    "one sample at a time": (5, None, "train(nn.Linear(4, 1), noise(4))"),
    "accumulation, and a last micro-batch with no update": (57, None, """
        optimizer = sgd()
        for number, size in enumerate([6] * 9 + [3]):
            model(noise(size, 4)).sum().backward()
            if number % 3 == 2: optimizer.step()
    """),
    "a closure": (18, None, """
        optimizer, x = torch.optim.LBFGS(model.parameters()), noise(6, 4)
        def closure():
            optimizer.zero_grad(); loss = (model(x) - 1).pow(2).mean(); loss.backward(); return loss
        for _ in range(3): optimizer.step(closure)
    """),
    "a GAN": (30, None, """
        maker, judge = nn.Linear(2, 4), nn.Linear(4, 1)
        for_maker, for_judge = over(maker), over(judge)
        def judged(x): judge(x).mean().backward()
        for _ in range(5):
            judged(noise(6, 4))
            fake = maker(noise(6, 2))
            judged(fake.detach()); for_judge.step()
            judged(fake); for_maker.step()
    """),
    "an actor and a critic, after the update of a lone weight": (30, None, """
        actor, critic = nn.Linear(4, 1), nn.Bilinear(4, 1, 1)
        heat = torch.ones(1, requires_grad=True)
        for_heat, for_actor, for_critic = torch.optim.SGD([heat]), over(actor), over(critic)
        for _ in range(5):
            seen = noise(6, 4); action = actor(seen)
            update(heat * action.detach(), for_heat)
            update(critic(seen, noise(6, 1)), for_critic)
            update(critic(seen, action), for_actor)
    """),
    "two views": (30, None, """
        net = Text(); optimizer = over(net)
        for _ in range(5): update(net(ids(6, 7)) * net(ids(6, 7)), optimizer)
    """),
    "an encoder and a decoder": (30, 210, """
        embed, encoder, decoder = nn.Embedding(9, 4), nn.GRU(4, 4), nn.GRU(4, 4)
        optimizer = over(embed, encoder, decoder)
        for _ in range(5):
            update(decoder(noise(3, 6, 4), encoder(embed(ids(7, 6)))[1])[0], optimizer)
    """),
    "a cell for each time step": (30, None, """
        cell = nn.GRUCell(4, 6); optimizer = over(cell)
        for length in range(3, 8):
            state = torch.zeros(6, 6)
            for x in noise(length, 6, 4): state = cell(x, state)
            update(state, optimizer)
    """),
    "acting with gradients, between minibatches": (160, None, """
        optimizer = sgd()
        for step in range(9):
            model(noise(1, 4)).item()
            if step > 3: update(model(noise(32, 4)), optimizer)
    """),
    "validation with gradients": (30, None, """
        optimizer = sgd()
        for step in range(5):
            update(model(noise(6, 4)), optimizer)
            if step % 2: model(noise(100, 4))
    """),
    "a sweep whose models and optimizers are all made first": (54, None, """
        for net, optimizer in [(net, over(net)) for net in [nn.Linear(4, 1) for _ in range(3)]]:
            for _ in range(3): update(net(noise(6, 4)), optimizer)
    """),
    "a job that only infers": (27, 189, """
        net, head = Text().eval(), nn.Linear(1, 1)
        with torch.no_grad():
            for size in (6, 6, 6, 6, 3): head(net(ids(size, 7)))
    """),
    "a cycle that ends within a step": (108, None, """
        optimizer = sgd()
        for number, (x, y) in enumerate(islice(cycle(DataLoader(rows(36), batch_size=8)), 15)):
            loss_on(x, y).backward()
            if number % 3 == 2: optimizer.step()
    """),
    "one batch, over and over": (160, None, """
        optimizer, (x, y) = sgd(), next(iter(DataLoader(rows(36), batch_size=8)))
        for _ in range(20): train_on(x, y, optimizer)
    """),
    "slices of a loader's only batch": ("another size", None, """
        optimizer, (x, y) = sgd(), next(iter(DataLoader(rows(40), batch_size=40)))
        for at in range(20): train_on(x[at : at + 2], y[at : at + 2], optimizer)
    """),
    "a graph with a list of edges": ("nodes", None, """
        train(Does(lambda layer, x, edges: layer(x)[edges[0]]), noise(9, 4), ids(2, 20))
    """),
    "a graph with a sparse matrix": ("nodes", None, """
        train(Does(lambda layer, x, a: a @ layer(x)), noise(9, 4), torch.eye(9).to_sparse())
    """),
    "losses summed in a loop": ("maybe on the same batch", None, """
        optimizer = sgd()
        for _ in range(5): update(sum(model(noise(6, 4)) for _ in range(3)), optimizer)
    """),
    "two passes from two lines": ("maybe on the same batch", None, """
        optimizer = sgd()
        for _ in range(5):
            model(noise(6, 4)).sum().backward()
            model(noise(6, 4)).sum().backward(); optimizer.step()
    """),
    "a list of images": ("which dimension", None, """
        net = Does(lambda layer, images: layer(torch.stack(images)), nn.Conv2d(3, 1, 1))
        train(net, [noise(3, 2, 2)] * 6)
    """),
    "a compiled model that may put time first": ("which dimension", None, """
        layer = nn.TransformerEncoderLayer(4, 2, 8)
        train(torch.compile(Text(layer), backend="eager"), ids(7, 6))
    """),
}  # fmt: skip


@pytest.mark.parametrize(("samples", "tokens", "loop"), LOOPS.values(), ids=LOOPS)
def test_counts_are_right_or_unknown(box, samples, tokens, loop):
    report = box.train(textwrap.dedent(MODELS) + textwrap.dedent(loop))
    assert report["tokens"] == tokens
    assert not [note for note in report["notes"] if " is off" in note]
    if isinstance(samples, str):
        assert (report["samples"], report["samples_per_s"], report["inferred"]) == (None, None, [])
        assert samples in " ".join(report["notes"])
    else:
        assert report["samples"] == samples
        assert report["inferred"] == (["samples", "tokens"] if tokens else ["samples"])


def test_the_report_marks_what_is_inferred(box):
    box.train(textwrap.dedent(MODELS) + "train(Text(), ids(6, 7))")
    text = box.gpuwatch("report").stdout
    assert "~30 samples" in text and "~210 tokens" in text


def test_what_the_script_gives_is_not_marked(box):
    report = box.train("""
        optimizer = sgd()
        for _ in range(3):
            train_on(torch.ones(6, 4), torch.ones(6, 1), optimizer); gpuwatch.step(samples=2)
    """)
    assert (report["samples"], report["inferred"]) == (6, [])


def test_no_input_is_kept(box):
    box.train("""
        import weakref
        optimizer = sgd()
        for _ in range(3):
            x = torch.ones(6, 4); held = weakref.ref(x)
            model(x); del x
            assert held() is None
            train_on(torch.ones(6, 4), torch.ones(6, 1), optimizer)
    """)


def test_a_pair_stacked_by_the_collate_function_is_one_sample(box):
    report = box.train("""
        def stack(items): return {"input_ids": torch.ones(2 * len(items), 4)}
        optimizer = sgd()
        for batch in DataLoader(range(10), 4, sampler=list(range(10)), collate_fn=stack):
            train_on(batch["input_ids"], 0, optimizer)
    """)
    assert (report["samples"], report["tokens"], report["inferred"]) == (10, 80, [])
