"""Each score's formula in float64, with pixels as rows, from NumPy, SciPy and scikit-learn alone.

An oracle takes the normal `Rows` and the `Rows` to score.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import StandardScaler, normalize


class Rows(NamedTuple):
    h: np.ndarray
    z: np.ndarray
    layers: tuple = ()


def standardised(oracle, normal, rows):
    usual = oracle(normal, normal)
    return (oracle(normal, rows) - usual.mean()) / usual.std()


def energy(normal, rows, temperature=1):
    return -temperature * logsumexp(rows.z / temperature, axis=1)


def neco(normal, rows, rank=None):
    pca = PCA(rank or min(64, normal.h.shape[1] // 2), svd_solver="full").fit(normal.h)
    return -np.linalg.norm(pca.transform(rows.h), axis=1) / np.linalg.norm(rows.h - pca.mean_, axis=1)


def hybrid(normal, rows, alpha=0.6, temperature=1, rank=None):
    geometry = standardised(lambda *both: neco(*both, rank), normal, rows)
    return alpha * geometry + (1 - alpha) * standardised(lambda *both: energy(*both, temperature), normal, rows)


def original_neco(normal, rows):
    scaler = StandardScaler().fit(normal.h)
    return neco(*(each._replace(h=scaler.transform(each.h)) for each in (normal, rows)))


def msp(normal, rows):
    p = np.sort(softmax(rows.z, axis=1))
    return np.log(p[:, :-1].sum(1) / p[:, -1])


def sml(normal, rows):
    usual = [normal.z.max(1)[normal.z.argmax(1) == label] for label in rows.z.argmax(1)]
    return np.array([(own.mean() - top) / own.std() for own, top in zip(usual, rows.z.max(1), strict=True)])


def _class_means(values, normal):
    return np.stack([values[normal.z.argmax(1) == label].mean(0) for label in range(normal.z.shape[1])])


def mahalanobis(normal, rows):
    means = _class_means(normal.h, normal)
    within = np.cov(normal.h - means[normal.z.argmax(1)], rowvar=False, bias=True)
    return cdist(rows.h, means, "mahalanobis", VI=np.linalg.inv(within)).min(1)


def _last_layer(normal):
    solution = np.linalg.lstsq(np.c_[normal.h, np.ones(len(normal.h))], normal.z, rcond=None)[0]
    return solution[:-1].T, solution[-1]


def vim(normal, rows):
    weight, bias = _last_layer(normal)
    origin = -np.linalg.pinv(weight) @ bias
    rest = np.linalg.svd(normal.h - origin, full_matrices=False)[2][normal.h.shape[1] // 2 :]
    usual, residual = (np.linalg.norm((each.h - origin) @ rest.T, axis=1) for each in (normal, rows))
    return normal.z.max(1).mean() / usual.mean() * residual + energy(normal, rows)


def head_dropout(normal, rows, masks):
    weight, bias = _last_layer(normal)
    return entropy(np.mean([softmax(rows.h * mask @ weight.T + bias, axis=1) for mask in masks], 0), axis=1)


def dropout_vim(normal, rows):
    masks = (torch.rand(8, rows.h.shape[1], generator=torch.Generator().manual_seed(0)) >= 0.25).numpy() / 0.75
    return (standardised(lambda *both: head_dropout(*both, masks), normal, rows) + standardised(vim, normal, rows)) / 2


def semantic_energy(normal, rows):
    return -logsumexp(rows.z * cosine_similarity(rows.z, _class_means(normal.z, normal)).clip(0), axis=1)


def multi_layer_energy(normal, rows):
    def layer(index):
        return standardised(lambda _, each: -logsumexp(each.layers[index], axis=1), normal, rows)

    earlier = np.mean([layer(index) for index in (-3, -2, -1)], 0)
    return semantic_energy(normal, rows) + 0.5 * semantic_energy(normal, normal).std(ddof=1) * earlier


def semantic_fusion(normal, rows):
    def layer(index):
        views = (each._replace(h=normalize(each.layers[index])) for each in (normal, rows))
        return standardised(mahalanobis, *views)

    return standardised(multi_layer_energy, normal, rows) + np.mean([layer(index) for index in (-3, -2, -1)], 0)


def prototypes(normal, rows):
    """Lloyd's rounds on the sphere, from the first rows. Centres are kept in half precision."""
    points = normalize(normal.h)
    centres = points[: len(points) // 8]
    for _ in range(6):
        nearest = cosine_similarity(points, centres).argmax(1)
        centres = normalize([1e-3 * centre + points[nearest == n].sum(0) for n, centre in enumerate(centres)])
    return 1 - (normalize(rows.h) @ centres.astype(np.float16).T).max(1)


ORACLES = {
    "prototypes": prototypes,
    "hybrid": hybrid,
    "neco": neco,
    "energy": energy,
    "msp": msp,
    "max-logit": lambda normal, rows: -rows.z.max(1),
    "entropy": lambda normal, rows: entropy(softmax(rows.z, axis=1), axis=1),
    "sml": sml,
    "rba": lambda normal, rows: -np.tanh(rows.z).sum(1),
    "mahalanobis": mahalanobis,
    "mahalanobis-normalised": lambda *both: mahalanobis(*(each._replace(h=normalize(each.h)) for each in both)),
    "knn": lambda normal, rows: cdist(normalize(rows.h), normalize(normal.h)).min(1),
    "vim": vim,
    "dropout-vim": dropout_vim,
    "neco-original": original_neco,
    "semantic-energy": semantic_energy,
    "multi-layer-energy": multi_layer_energy,
    "semantic-fusion": semantic_fusion,
}
