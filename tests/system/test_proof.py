import subprocess
import sys

import pytest

import run_proof
from epaup.codec import expand
from epaup_tx.linalg import basis
from epaup_tx.linalg.svd import Svd, thin_svd
from epaup_tx.read import from_e_paup

SMALL = ["--vocab", "200", "--width", "32"]


def test_the_command_verifies_the_method():
    done = subprocess.run([sys.executable, run_proof.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(
        "\nE-PAUP embedding-driven projection and SVD factorization verified.\n"
    )


@pytest.mark.parametrize(
    "sizes", ["--vocab 1 --width 1 --rank 1", "--vocab 99 --width 17 --rank 17 --k 2 --seed 5"]
)
def test_it_holds_at_odd_sizes(sizes):
    assert run_proof.main(sizes.split()) == 0


def without_the_last_value(left, right):
    u, s, v = thin_svd(left, right)
    s[-1] = 0
    return Svd(u, s, v)


def unbalanced(self):
    return self.u * self.s, self.v


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (from_e_paup, "thin_svd", without_the_last_value),
        (Svd, "balanced", unbalanced),
        (basis, "_eigenvectors", lambda gram, true=basis._eigenvectors: true(-gram)),
        (from_e_paup, "exact_product", lambda left, right: left @ right),
        (expand.Embedding, "times", lambda self, c, true=expand.Embedding.times: true(self, -c)),
    ],
)
def test_it_fails_when_the_product_is_wrong(owner, name, fault, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, fault)
    assert run_proof.main(SMALL) == 1
    printed = capsys.readouterr().out
    assert "FAIL" in printed and "verified" not in printed
