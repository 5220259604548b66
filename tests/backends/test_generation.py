"""`generate`, over decoders written by hand."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.backends import decoders
from tests.backends.decoders import MAX_LENGTH, STOP
from tests.backends.programs import export, lowered
from tests.harness.process import run_python
from truefold import backends
from truefold.backends.runtime.generation.sampling import Sampler

PROMPTS = [[5, 9, 200], list(range(40, 59)), [7]]
UNICODE = "naïve 你好 👩‍👩‍👧 \ufffd ok {{ 7 * 7 }} {% raw %}"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return decoders.Decoder()


@pytest.fixture(scope="module")
def module(model):
    return decoders.lower(model)


@pytest.fixture(scope="module")
def echo_module():
    pytest.importorskip("tokenizers")
    return decoders.echo()


@pytest.fixture
def echo(echo_module):
    return echo_module.session()


def test_unequal_prompts_give_what_each_gives_alone_with_no_cache(model, module):
    expected = [model.greedy(prompt, 12) for prompt in PROMPTS]
    assert len({tuple(row) for row in expected}) == 3 and len(set(expected[0])) > 4
    assert backends.generate(module, PROMPTS, 12).tokens() == expected
    assert backends.generate(module, PROMPTS[1], 12).tokens() == expected[1:2]
    assert backends.generate(module, torch.tensor(PROMPTS[:1] * 2), 12).tokens() == expected[:1] * 2
    assert backends.generate(module, PROMPTS, 0).tokens() == [[], [], []]


@pytest.mark.parametrize(("per_row", "dynamic"), [(False, True), (True, False), (False, False)])
def test_shared_positions_and_static_sizes(model, per_row, dynamic):
    module, prompts = decoders.lower(model, per_row, dynamic), [PROMPTS[1][:6], PROMPTS[1]]
    expected = [model.greedy(prompt, MAX_LENGTH - len(prompt)) for prompt in prompts]
    assert backends.generate(module, prompts).tokens() == expected
    assert backends.generate(module, prompts, 5).tokens() == [row[:5] for row in expected]


def test_a_long_prompt_is_prefilled_in_chunks(module):
    session, calls = module.session(), []
    call = session._call
    session._call = lambda name, *args: calls.append((name, args[0].shape[1])) or call(name, *args)
    backends.generate(session, PROMPTS[1], 1).tokens()
    assert calls == [("prefill", 8)] * 2 + [("decode", 1)] * 3


def test_each_row_ends_at_its_stop_token_or_the_end_of_the_cache(model, module):
    whole = [model.greedy(prompt, MAX_LENGTH - len(prompt)) for prompt in PROMPTS]
    assert backends.generate(module, PROMPTS).tokens() == whole
    stop = whole[0][3]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in whole]
    stream = list(backends.generate(module, PROMPTS, stop_tokens=[stop]))
    assert [token.row for token in stream[:3]] == [0, 1, 2]
    assert [[token.id for token in stream if token.row == row] for row in range(3)] == expected


def test_generations_at_once_do_not_share_a_cache_and_leave_it_empty(model, module):
    expected = [[model.greedy(prompt, 10)] for prompt in PROMPTS]
    first, second = (backends.generate(module, prompt, 10) for prompt in PROMPTS[:2])
    assert len(list(zip(first, second, strict=True))) == 10
    assert [first.tokens(), second.tokens()] == expected[:2]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda prompt: backends.generate(module, prompt, 10).tokens(), PROMPTS)
        assert list(results) == expected
    next(abandoned := backends.generate(module, PROMPTS))
    assert module.state_dict()["keys"].any()
    del abandoned
    assert not module.state_dict()["keys"].any()


def test_a_seed_repeats_a_sample(module):
    def sample(**options):
        return backends.generate(module, PROMPTS[:1] * 2, 8, temperature=1.5, **options).tokens()

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    torch.manual_seed(0)
    first, second = sample(), sample()
    torch.manual_seed(0)
    assert sample() == first != second and first[0] != first[1]
    assert (
        sample(top_k=1)
        == sample(top_p=1e-6)
        == backends.generate(module, PROMPTS[:1] * 2, 8).tokens()
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "rows", "kept"),
    [
        (1.0, None, None, 4000, 5),
        (2.0, 3, None, 4000, 3),
        (1.0, 99, 0.8, 4000, 3),
        (1.0, None, 0.8, 7, 3),  # Few rows are drawn by rejection.
        (0.5, None, 0.8, 7, 2),
        (1.0, 2, 0.6, 4000, 1),
        (1e-30, None, 0.9, 7, 1),
    ],
)
def test_samples_follow_the_filtered_distribution(temperature, top_k, top_p, rows, kept):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chances = torch.tensor([0.05, 0.25, 0.0, 0.45, 0.15, 0.10])
    sample, logits = Sampler(temperature, top_k, top_p, 0, device), chances.log().to(device)
    drawn = torch.cat([sample(logits.expand(rows, -1)) for _ in range(4000 // rows)])
    expected = chances.where(chances >= chances.topk(kept).values[-1], 0)
    expected = (expected / expected.max()) ** (1 / temperature)
    found = drawn.flatten().bincount(minlength=6).cpu() / len(drawn)
    assert (found > 0).tolist() == (expected > 0).tolist()
    torch.testing.assert_close(found, expected / expected.sum(), atol=0.025, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * MAX_LENGTH, {}, "the prompt does not fit: its 48 tokens and 1 more"),
        ([[1], [1] * 40], {"max_new_tokens": 9}, "prompt 1 does not fit.*over the 48"),
        ([[1]] * 4, {}, "4 prompts.*at most 3"),
        ([], {}, "the prompt is empty"),
        ([1, 260], {}, "the token 260, and ids run from 0 to 259"),
        ([-1], {}, "the token -1"),
        (torch.ones(2), {}, "must be integer token ids"),
        (None, {}, "a prompt is token ids, text or a list of messages"),
        ("text", {}, "has no tokenizer"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(module, prompt, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        backends.generate(module, prompt, **options)


def test_a_module_that_is_no_decoder_is_told_what_it_lacks():
    module = lowered(torch.sin, torch.ones(1))
    for metadata, message in [
        (None, "not lowered for generation"),
        ({"max_length": 8, "stop": [1]}, "has the key 'stop'"),
        ({"max_length": "8"}, "expected int"),
        ({"max_length": 8}, r"must take integer tokens.*it takes \(float32\[1\]\)"),
    ]:
        module.metadata["generation"] = metadata
        with pytest.raises(ValueError, match=message):
            backends.generate(module, [1])


@pytest.mark.parametrize("word_pieces", [False, True])
def test_any_unicode_streams_whole(echo, word_pieces):
    echo.metadata["generation"]["tokenizer"] = decoders.byte_tokenizer(word_pieces)
    stream = backends.generate(echo, [UNICODE + "<end>", "é  👍<end>"])
    pieces = [token.text for token in stream if token.row == 1]
    assert [piece for piece in pieces if piece] == ["é", " ", " ", "👍"]
    assert stream.text() == [UNICODE, "é  👍"]
    assert backends.generate(echo, [*"é!".encode(), STOP]).text() == ["é!"]
    assert backends.generate(echo, "a 👍<end>", 3).text()[0].endswith("\ufffd")
    with pytest.raises(backends.InputError, match="not valid Unicode at character 1"):
        backends.generate(echo, "a\udc80")


def test_a_message_is_text_and_never_a_template(echo):
    assert backends.generate(echo, [{"role": "user", "content": UNICODE}]).text() == [UNICODE]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "template failed.*unsafe"),
        ("{{ messages.clear() }}", "template failed.*unsafe"),
        ("{% if %}", "template failed"),
        ("{{ raise_exception('no ' + messages[0].role) }}", "refuses the conversation: no user"),
        (None, "has no chat template"),
    ],
)
def test_a_template_runs_in_the_sandbox(echo, template, message):
    echo.metadata["generation"]["chat_template"] = template
    with pytest.raises(ValueError, match=message):
        backends.generate(echo, [{"role": "user", "content": "hi"}])


def test_a_file_generates_with_no_compiler_and_imports_a_tokenizer_only_for_text(echo, tmp_path):
    echo.save(tmp_path / "echo.tfold")
    code = f"""
        import sys
        from truefold import backends
        module = backends.load({str(tmp_path / "echo.tfold")!r})
        assert backends.generate(module, [4, 5, {STOP}]).tokens() == [[4, 5, {STOP}]]
        assert not {{"tokenizers", "jinja2"}} & set(sys.modules)
        assert backends.generate(module, [dict(role="user", content="hi")]).text() == ["hi"]
        heavy = {{"transformers", "triton", "sympy", "torch._dynamo", "truefold.backends.compiler"}}
        print(heavy & set(sys.modules))
    """
    assert run_python(code) == "set()"


@pytest.mark.parametrize("per_row", [True, False])
def test_on_kernels(model, kernel_device, per_row):
    model, on_gpu = copy.deepcopy(model).to(kernel_device), kernel_device.type == "cuda"
    if not (on_gpu or per_row):
        pytest.skip("one form is enough for the interpreter")
    spec = {"decode": {"cuda_graphs": on_gpu}, "prefill": {}}
    module, count = decoders.lower(model, per_row, True, "triton", spec), 20 if on_gpu else 3
    handle = module._prepared().by_method["decode"]
    handle._plain = None
    prompts = [PROMPTS[0], PROMPTS[1][:9]]
    expected = [model.greedy(prompt, count) for prompt in prompts]
    assert backends.generate(module, prompts, count).tokens() == expected
    if on_gpu:
        assert handle.graphs.recordings
        # Their sessions record graphs while the others sample.
        options = {"temperature": 1.0, "top_k": 1}
        with ThreadPoolExecutor(4) as pool:
            streams = [backends.generate(module, prompts, count, **options) for _ in range(8)]
            assert list(pool.map(backends.Generation.tokens, streams)) == [expected] * 8


def with_sampler(backend, device="cpu"):
    """A decoder that finds the id after the last one likeliest, and its own sampler."""

    def step(tokens, positions):
        return -(torch.arange(200, device=tokens.device) - tokens - 1).abs().float()

    example = [torch.zeros(2, 1, dtype=torch.int64, device=device) for _ in range(2)]
    programs = {
        "decode": export(step, *example, dims=[{0: torch.export.Dim("batch", min=1, max=2)}] * 2),
        "sample": backends.export_sampler(step(*example), max_batch=2),
    }
    module = backends.lower(programs, backend)
    module.metadata["generation"] = {"max_length": 8}
    return module


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_stored_sampler_draws_the_tokens(kernel_device, monkeypatch, backend):
    module = with_sampler(backend, kernel_device)
    if backend == "triton":
        module._prepared().by_method["sample"]._plain = None
    monkeypatch.setattr(Sampler, "_perturbed", None)
    for options in ({}, {"temperature": 9, "top_k": 1}, {"temperature": 9, "top_p": 1e-6}):
        assert backends.generate(module, [[7], [3]], 2, **options).tokens() == [[8, 9], [4, 5]]
    first, again, other = (
        backends.generate(module, [7], 3, 1e6, seed=n).tokens() for n in (1, 1, 2)
    )
    assert first == again != other and len(set(first[0])) == 3


def test_each_step_has_an_aligned_seed_of_its_own():
    def stored(logits, seed, *settings):
        assert not seed.dim() and not seed.data_ptr() % 16
        return seed[None]

    sample = Sampler(1.0, None, None, 0, torch.device("cpu"), stored)
    assert len({sample(torch.ones(1, 2)).item() for _ in range(600)}) == 600


def test_a_file_with_a_sampler_needs_no_operator_of_ours(tmp_path):
    module = with_sampler("reference")
    module.save(tmp_path / "m.tfold")
    expected = backends.generate(module, [7], 4, 0.9, 20, 0.8, seed=1).tokens()
    run_python(f"""
import sys
from truefold import backends
module = backends.load({str(tmp_path / "m.tfold")!r})
assert backends.generate(module, [7], 4, 0.9, 20, 0.8, seed=1).tokens() == {expected}
assert "truefold.reductions" not in sys.modules
""")


@pytest.mark.gpu
def test_the_next_steps_are_queued_before_a_token_is_waited_for(model):
    module, queued = decoders.lower(model).cuda(), []
    backends.generate(module, [1], 2).tokens()
    call = module._call

    def slow(*args):
        torch.cuda._sleep(200_000_000)
        queued.append(args[0])
        return call(*args)

    module._call = slow
    assert next(backends.generate(module, [1])).id == model.greedy([1], 1)[0]
    assert len(queued) == 3
