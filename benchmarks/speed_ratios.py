"""oddlens beside its peers and baselines. Each row is (work, ours, the other, its seconds)."""

import copy
import itertools
import shutil
from functools import partial

import numpy as np
import torch
from PIL import Image
from pytorch_ood import detector
from timing import process, race
from torch.nn import functional as F
from torchvision.models import resnet18

import oddlens
from oddlens import Evidence, Sample, scores
from oddlens.data.images import list_images, read_image
from oddlens.data.video import read_video, write_video
from oddlens.models import UNet


def plain_hybrid(evidence, score):
    """Equations 1 to 6 with pixels as rows, in the precision of `evidence`."""
    (geometry, energy), rows = score.scores, evidence.rows()
    centred = rows.features - geometry.score.mean.T
    neco = (centred @ geometry.score.basis.T.to(centred.dtype)).norm(dim=1) / (centred.norm(dim=1) + 1e-12)
    energies = rows.logits.logsumexp(1)
    return 0.6 * (-neco - geometry.mean) / geometry.deviation + 0.4 * (-energies - energy.mean) / energy.deviation


def float64_gap(evidence):
    """The largest difference from the equations, fitted and scored in float64 NumPy."""
    score = scores.hybrid()
    score.fit(Sample.of(evidence))
    h, z = (tensor.double().numpy() for tensor in evidence.rows().tensors)
    centred = h - h.mean(0)
    basis = np.linalg.svd(centred, full_matrices=False)[2][:16]
    neco = np.linalg.norm(centred @ basis.T, axis=1) / np.linalg.norm(centred, axis=1)
    energy = np.log(np.exp(z).sum(1))
    expected = -0.6 * (neco - neco.mean()) / neco.std() - 0.4 * (energy - energy.mean()) / energy.std()
    return np.abs(score(evidence).flatten().numpy() - expected).max()


def paper_monitor(photos):
    """The paper's U-Net. Its weights do not change its speed, so only its BatchNorm has seen data."""
    model, preprocess = UNet(19), oddlens.Preprocess(size=(256, 512))
    for layer in model.modules():
        layer.momentum = 1.0
    model(preprocess(torch.from_numpy(photos[0][None])))
    return oddlens.Monitor(model.eval(), "hybrid", preprocess=preprocess).fit(photos[:2]).calibrate(photos[2:5], 0.25)


def frames(photos, paper, scratch):
    frame, hybrid = photos[5], paper.scores["hybrid"]
    inputs = paper.preprocess(torch.from_numpy(frame[None]))
    for name, layout in (("first", torch.contiguous_format), ("last", torch.channels_last)):
        evidence = paper.model.evidence(inputs).map(partial(torch.Tensor.contiguous, memory_format=layout))
        ours, plain = race(partial(hybrid, evidence), partial(plain_hybrid, evidence, hybrid), repeats=41)
        work = f"the hybrid on 32 features and 19 logits, 256x512, channels {name}"
        yield work, ours, "the equations with pixels as rows", plain

    road, fast = oddlens.load("road"), oddlens.load("road-fast")
    fast.export(scratch / "road-fast.onnx", int8=True)
    paper.export(scratch / "unet.onnx", int8=True, normal=photos[2:5])
    exports = [oddlens.load(scratch / name).session for name in ("road-fast.onnx", "unet.onnx")]
    small = np.asarray(Image.fromarray(frame).resize((512, 256)))
    unet, pipeline, *times = race(
        lambda: paper.model(inputs),
        lambda: plain_hybrid(paper.model.evidence(inputs), hybrid),
        lambda: exports[0].run(None, {"image": frame[None]}),
        lambda: exports[1].run(None, {"image": small[None]}),
        lambda: fast(frame),
        lambda: road(frame),
        repeats=11,
    )
    names = ["`road-fast` exported in int8, 720p", "the paper's U-Net and hybrid exported in int8", "`road-fast`, 720p"]
    yield from ((name, ours, "the paper's pipeline", pipeline) for name, ours in zip(names, times, strict=False))
    yield "`road`, 720p", times[-1], "the paper's U-Net alone", unet

    score = next(iter(road.scores.values()))
    seen, image = road(frame).evidence, road.preprocess.colours(road.preprocess(torch.from_numpy(frame[None])))
    grid = score(seen)
    yield "`road`'s refinement", race(lambda: score.refine(grid, seen, image))[0], "all of `road`", times[-1]


def distances():
    labels, head = torch.arange(60_000) % 10, torch.nn.Linear(512, 10)
    features = (torch.randn(10, 512)[labels] + torch.randn(60_000, 512)).relu()
    normal, fresh = (Evidence(part, head(part)) for part in features.split(50_000))
    pairs = {
        "Mahalanobis": (scores.Mahalanobis(), detector.Mahalanobis(None), 11),
        "ViM": (scores.ViM(256), detector.ViM(None, 256, head.weight, head.bias), 11),
        "kNN, k = 1": (scores.KNN(1), detector.KNN(None, 1), 5),
        "kNN, k = 50": (scores.KNN(50), detector.KNN(None, 50), 5),
    }
    for name, (score, peer, repeats) in pairs.items():
        ours, theirs = race(
            lambda score=score: (score.fit(Sample.of(normal, labels[:50_000])), score(fresh)),
            lambda peer=peer: peer.fit_features(normal.features, labels[:50_000]).predict_features(fresh.features),
            repeats=repeats,
            warm=False,
        )
        yield f"{name}: fit on 50,000 x 512, score 10,000", ours, "pytorch-ood", theirs


def six_scores():
    model, images = resnet18(num_classes=10).eval(), torch.randn(600, 3, 32, 32)
    encoder = copy.deepcopy(model)
    encoder.fc = torch.nn.Identity()
    known = encoder(images), torch.arange(600) % 10
    peers = [kind(model) for kind in (detector.MaxSoftmax, detector.MaxLogit, detector.Entropy, detector.EnergyBased)]
    peers += [detector.Mahalanobis(encoder).fit_features(*known)]
    peers += [detector.ViM(encoder, 256, model.fc.weight, model.fc.bias).fit_features(*known)]
    monitor = oddlens.Monitor(model, ["msp", "max-logit", "entropy", "energy", "mahalanobis", "vim"]).fit([images])
    batch = torch.randn(8, 3, 224, 224)
    ours, theirs = race(lambda: monitor(batch), lambda: [peer(batch) for peer in peers], repeats=5)
    yield "six scores on ResNet-18, 8 images", ours, "six pytorch-ood detectors", theirs


def scanning(data, scratch):
    photos, drive = list_images(data / "road-anomaly/images"), list_images(data / "camvid/val/images")
    monitors = {
        "`road`": ("road", 16),
        "`road-fast`": ("road-fast", 64),
        "`road-fast` exported in int8": (scratch / "road-fast.onnx", 80),
    }
    for name, (monitor, count) in monitors.items():
        monitor, folder, clip = oddlens.load(monitor), scratch / f"photos{count}", scratch / f"clip{count}.mp4"
        folder.mkdir()
        with write_video(clip) as video:
            for number, photo, still in zip(range(count), itertools.cycle(photos), itertools.cycle(drive)):
                shutil.copy(photo, folder / f"{number}{photo.suffix}")
                pixels = torch.from_numpy(read_image(still)).permute(2, 0, 1)[None]
                video.write(
                    F.interpolate(pixels, (720, 1280), mode="bilinear")[0].permute(1, 2, 0).numpy(), number / 25
                )
        decoded = {folder: [*map(read_image, list_images(folder))], clip: [each.pixels() for each in read_video(clip)]}
        for source, pictures in decoded.items():
            ours, alone = race(
                lambda monitor=monitor, source=source: oddlens.scan(monitor, source, scratch / "scan", overwrite=True),
                lambda monitor=monitor, pictures=pictures: [monitor(picture).alarm for picture in pictures],
                repeats=3,
                warm=False,
            )
            kind = "photos" if source == folder else "video"
            yield f"`scan` of 720p {kind} with {name}, a frame", ours / count, "the monitor alone", alone / count


def start_up():
    ours, theirs = race(lambda: process("-m", "oddlens", "--help"), lambda: process("-c", "import torch"), repeats=3)
    yield "`oddlens --help`", ours, "`import torch`", theirs
