"""Timing for the analyzer."""

from helpers import (
    run,
)


def test_ending_a_trace_never_overtakes_gloo(tmp_path):
    """Each window ends straight after DDP's sum. Without a wait for gloo's thread, some corrupt the heap."""
    (tmp_path / "windows.py").write_text(
        "import pathlib, sys, torch\nfrom plainfit.job import runtime, spans\n"
        "runtime.start('cpu')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))\n"
        "for _ in range(300):\n"
        "    with spans.trace_window([1, 1], 0, pathlib.Path(sys.argv[1])) as mark_step:\n"
        "        model(torch.ones(2, 8)).sum().backward()\n"
        "        mark_step()\n"
        "runtime.finish()\n"
    )
    assert run(tmp_path / "windows.py", str(tmp_path), 2)[1].count("Trace saved") == 300
