import numpy as np
import pytest
import torch
from torch.testing import assert_close

from epaup.errors import InputError
from epaup_tx.method import RCRA
from tests.transmitter.method import tiny


def example():
    torch.manual_seed(0)
    labels = torch.randint(0, 300, (2, 6))
    labels[0, :3] = labels[1, 5] = -100
    return torch.randn(2, 6, 300, requires_grad=True), labels, torch.randn(300, 3)


def test_the_loss_is_the_formula_token_by_token():
    logits, labels, table = example()
    terms = []
    for row, position in (labels[:, 1:] != -100).nonzero():
        z, target = logits[row, position], labels[row, position + 1]
        top = z.argsort(descending=True)[:256]
        distance = (z[top].softmax(0) @ table[top] - table[target]).square().sum()
        terms.append(0.3 * distance - z.log_softmax(0)[target])
    expected, found = torch.stack(terms).mean(), RCRA(table.numpy(), 0.3)(logits, labels)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))


def test_at_alpha_zero_it_is_the_models_own_loss():
    model = tiny.base()
    outputs = model(input_ids=tiny.IDS, labels=tiny.IDS)
    assert_close(RCRA(model, 0)(outputs, tiny.IDS), outputs.loss)


def test_a_batch_with_no_label_gives_no_gradient_and_no_nan():
    logits, labels, table = example()
    RCRA(table)(logits, torch.full_like(labels, -100)).backward()
    assert not logits.grad.any()


def test_the_default_table_is_the_embeddings_principal_components():
    model = tiny.base()
    e = model.get_input_embeddings().weight.data.add_(1).double()
    expected = torch.linalg.svd(e - e.mean(0)).U[:, :3] * (len(e) / 3) ** 0.5
    assert_close(RCRA(model).coordinates.abs(), expected.abs().float(), atol=5e-3, rtol=0)


def test_a_wrong_table_or_weight_is_refused():
    logits, labels, table = example()
    with pytest.raises(InputError, match="299 rows for 300 logits"):
        RCRA(table[1:])(logits, labels)
    with pytest.raises(InputError, match="finite"):
        RCRA(np.full((300, 3), np.nan))
    with pytest.raises(InputError, match="alpha"):
        RCRA(table, -1)
