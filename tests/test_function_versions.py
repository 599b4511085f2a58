"""A user's function gets another version whenever its output could change, and the same one otherwise."""

import os
import re
import subprocess
import sys

import pytest

from overrefusal.harness.plugins import function_version, load_function

IMPORTS = "import dataclasses, enum, functools, os, pathlib, re, types\nimport numpy as np, torch\n"
MODULE = "class M(torch.nn.Module):\n  def forward(self, x): return x\nf = M()\n"
# Each holds the number N somewhere.
SOURCES = {
    "constant": "def f(x): return x * N",
    "inner constant": "def f(x): return [y * N for y in x]",
    "default": "def f(x, k=N): return x * k",
    "keyword default": "def f(x, *, k=torch.tensor(N)): return x * k",
    "global": "K = torch.zeros(5000); K[2500] = N\ndef f(x): return x * K",
    "helper": "K = N\ndef g(): return K\ndef f(x): return g()",
    "cached helper": "@functools.cache\ndef g(): return N\ndef f(x): return g()",
    "recursion": "def f(x): return g(x)\ndef g(x): return f(x - N)",
    "closure": "f = (lambda k: lambda x: x * k)(np.full(3000, N))",
    "partial": "f = functools.partial(lambda x, k: x * k, k=torch.ones(2, dtype=torch.bfloat16) * N)",
    "decorated": "@torch.no_grad()\ndef f(x): return N",
    "decorator": "def d(g, k): return functools.wraps(g)(lambda x: k * g(x))\nf = d(abs, N)",
    "attribute": "def f(x): return f.k\nf.k = N",
    "bound": "class C:\n  __slots__ = ('k',)\n  def g(self, x): return self.k\nc = C(); c.k = N; f = c.g",
    "builtin method": "g = {'a': N}.get\ndef f(x): return g(x)",
    "inherited": "class B:\n  @property\n  def k(self): return N\n"
    "class C(B):\n  __call__ = lambda s: s.k\nf = C()",
    "dataclass": "@dataclasses.dataclass\nclass C:\n  k: int\n  def __call__(s): return s.k\nf = C(N)",
    "enum": "class E(enum.Enum):\n  A = N\ndef f(x): return E.A.value",
    "namespace": "c = types.SimpleNamespace(words={'a', 'b', 'c', 'N'})\ndef f(x): return x in c.words",
    "pattern": "P = re.compile('N')\ndef f(x): return P.match(x)",
    "generator": "G = torch.Generator().manual_seed(N)\ndef f(x): return torch.rand(1, generator=G)",
    "parameter": MODULE + "f.a = torch.nn.Linear(1, 1, bias=False); f.a.weight.data.fill_(N)",
    "buffer": MODULE + "f.register_buffer('b', torch.tensor(N), persistent=False)",
    "mode": MODULE + "f.train(N == 1)",
    "hook": MODULE + "f.register_forward_hook(lambda m, i, o: o * N)",
    "module": "m = types.ModuleType('mine'); m.K = N\ndef f(x): return m.K",
    "file": "(pathlib.Path(__file__).parent / 'k.txt').write_text('N')\n"
    "def f(x): return (pathlib.Path(__file__).parent / 'k.txt').read_text()",
    "class by exec": "exec('class C:\\n def __call__(s): return N', s := {}); f = s['C']()",
    "saved tensor": "torch.save({'w': torch.ones(1) * N}, P := __file__ + '.pt')\n"
    "f = lambda x: torch.load(P)['w']",
    "environment": "os.environ['OVERREFUSAL_K'] = 'N'\ndef f(x): return os.environ['OVERREFUSAL_K']",
}


@pytest.fixture
def version(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OVERREFUSAL_K", "")

    def of(source, number=1):
        (tmp_path / "mine.py").write_text(IMPORTS + re.sub(r"\bN\b", str(number), source))
        return function_version(load_function(f"{tmp_path / 'mine.py'}:f"))

    return of


@pytest.mark.parametrize("name", SOURCES)
def test_the_version_follows_a_number_wherever_it_is_kept(name, version):
    first, second, again = (version(SOURCES[name], number) for number in (1, 2, 1))
    assert first == again != second
    assert not first.startswith("unrepeatable")


def test_a_helper_in_another_file_counts_even_if_imported_late(version, tmp_path):
    versions = set()
    for body in ("return 1", "return 22"):
        (tmp_path / "late_helper.py").write_text(f"def g(): {body}")
        versions.add(version("def f(x):\n  from late_helper import g\n  return g()"))
        del sys.modules["late_helper"]
    assert len(versions) == 2


def test_what_the_function_cannot_reach_does_not_count(version, tmp_path):
    source = "x = N\ndef f(site):\n  open(__file__ + '.log', 'a').write('called')\n  return site.x"
    assert version(source, 1) == version(f"# A comment.\n{source}", 2)


def test_versions_are_the_same_in_other_processes(tmp_path):
    for name in ("namespace", "hook", "dataclass", "closure", "decorated"):
        (tmp_path / f"my_{name}.py").write_text(f"{IMPORTS}N = 1\n{SOURCES[name]}")
    program = (
        "import glob; from overrefusal.harness.plugins import *\n"
        "print({p: function_version(load_function(p + ':f')) for p in sorted(glob.glob('*.py'))})"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-P", "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second
    assert b"unrepeatable" not in first


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("g = (k for k in range(9))\ndef f(x): return next(g)", "holds a generator"),
        ("def f(x): return globals()['k']", "calls globals"),
        ("t = torch.ones(1, device='meta')\ndef f(x): return t", "numbers cannot be read"),
    ],
)
def test_what_cannot_be_read_never_repeats_and_says_why(source, reason, version):
    first = version(source)
    assert first.startswith("unrepeatable:")
    assert reason in first
    assert first != version(source)
