"""Benchmark cases for ops, SVMs and the metric. Each yields `BenchmarkResult` rows."""

from functools import partial

import torch
import torch.nn.functional as F
from baselines import (
    CaseUnavailableError,
    import_baseline,
    load_vlfeat,
    make_coco_evaluator,
    run_vlfeat_sift,
)
from measuring import BenchmarkResult, measure_on_all_cores, measure_time
from scipy import sparse

from clod_torch import RBFSVM, BagOfWordsClassifier, LinearSVM, VOCAveragePrecision, ops
from clod_torch.io.voc import read_annotation
from clod_torch.ops.image import to_grayscale
from clod_torch.ops.image_batch import ImageBatch, shrink_batch

CLASS_COUNT = 20
PAPER_WORD_COUNT = 10_240
SINGLE_THREADED = "single-threaded baseline"


def _apply_to_each(function, images, **kwargs):
    """Discard each result, so that the peak memory is that of one image."""
    for image in images:
        function(image, **kwargs)


def _sample_rows(values, count):
    return values[torch.randperm(len(values), device=values.device)[:count]]


def measure_hog(inputs):
    timings = {
        name: measure_time(partial(ops.hog, batch), len(batch))
        for name, batch in inputs.batches.items()
    }
    arrays = {
        name: batch.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        for name, batch in inputs.batches.items()
    }
    typical_name = next(name for name, batch in inputs.batches.items() if batch is inputs.images)
    skimage_hog = import_baseline("skimage.feature").hog
    seconds = measure_on_all_cores(partial(skimage_hog, arrays[typical_name][0], channel_axis=2))
    yield BenchmarkResult(f"HOG, {typical_name}", timings[typical_name], "scikit-image", seconds)
    extract_fhog = import_baseline("pyfhog").extract_fhog_features
    for name, images in arrays.items():
        seconds = measure_on_all_cores(partial(_apply_to_each, extract_fhog, images), len(images))
        yield BenchmarkResult(f"HOG, {name}", timings[name], "pyfhog", seconds)


def measure_lbp(inputs):
    skimage_lbp = import_baseline("skimage.feature").local_binary_pattern
    for name, batch in inputs.batches.items():
        gray = to_grayscale(batch.float()).byte()
        timing = measure_time(partial(ops.lbp, gray[:, None]), len(batch))
        run_baseline = partial(
            _apply_to_each, skimage_lbp, gray.cpu().numpy(), P=8, R=1, method="nri_uniform"
        )
        seconds = measure_on_all_cores(run_baseline, len(batch))
        yield BenchmarkResult(f"LBP, {name}", timing, "scikit-image", seconds)


def measure_sift(inputs):
    vlfeat = load_vlfeat()
    for name, batch in inputs.batches.items():
        gray = to_grayscale(batch.float()).cpu()
        timing = measure_time(partial(_apply_to_each, ops.dense_sift, batch), len(batch), 3)
        seconds = measure_on_all_cores(partial(run_vlfeat_sift, vlfeat, gray), len(batch), 1)
        yield BenchmarkResult(f"dense SIFT, {name}", timing, "VLFeat", seconds)


def measure_llc_coding(inputs):
    """Time dense SIFT plus codeword search, beside an exact and an equal-recall faiss index."""
    if not isinstance(inputs.model.classifier, BagOfWordsClassifier):
        raise CaseUnavailableError(f"--model {inputs.model_directory} is not a bag of words")
    settings = inputs.model.classifier.settings
    if (settings.sift_sizes, settings.sift_stride) != ([8, 16, 25, 36], 4):
        raise CaseUnavailableError("the baseline needs the default sift_sizes and sift_stride")
    faiss = import_baseline("faiss")
    encoder = inputs.model.classifier.vocabularies["sift"]
    codebook = encoder.codebook.cpu().numpy()
    image = inputs.images[0]
    descriptors = ops.dense_sift(image).values.cpu().numpy()
    gray = to_grayscale(image[None].float()).cpu()
    sift_seconds = measure_on_all_cores(partial(run_vlfeat_sift, load_vlfeat(), gray))

    flat_index = faiss.IndexFlatL2(128)
    flat_index.add(codebook)
    exact_search = measure_time(lambda: flat_index.search(descriptors, 5)[1], repeat_count=2)

    def compute_recall(words):
        return (words[:, :, None] == exact_search.result[:, None]).any(2).mean()

    timing = measure_time(
        lambda: encoder.encode_batch(*shrink_batch(ImageBatch.from_stack(image), 500))
    )
    recall = compute_recall(timing.result.words.cpu().numpy())
    workload = "image to SIFT codes"
    seconds = sift_seconds + exact_search.seconds
    yield BenchmarkResult(
        workload, timing, "VLFeat + faiss, exact", seconds, f"recall {recall:.3f}"
    )

    ivf_index = faiss.index_factory(128, "IVF128,Flat")
    ivf_index.train(codebook)
    ivf_index.add(codebook)
    while (ivf_recall := compute_recall(ivf_index.search(descriptors, 5)[1])) < recall:
        ivf_index.nprobe += 1
    ivf_search = measure_time(lambda: ivf_index.search(descriptors, 5), repeat_count=2)
    seconds = sift_seconds + ivf_search.seconds
    notes = f"baseline recall {ivf_recall:.3f}"
    yield BenchmarkResult(workload, timing, "VLFeat + faiss IVF", seconds, notes)


def measure_kmeans(inputs):
    baseline = import_baseline("faiss").Kmeans(128, 4096, niter=10, min_points_per_centroid=1)
    images = map(inputs.load_image, inputs.image_paths[:50])
    samples = torch.cat([_sample_rows(ops.dense_sift(image).values, 2000) for image in images])
    seconds = measure_time(lambda: baseline.train(samples.cpu().numpy()), repeat_count=1).seconds

    def compute_inertia(centers):
        return (samples - centers[ops.nearest_words(samples, centers)[:, 0]]).square().sum()

    baseline_inertia = compute_inertia(samples.new_tensor(baseline.centroids))
    for name, shortlist in (("exact", 0), ("two-level", 256)):
        run_kmeans = partial(ops.kmeans, samples, 4096, 10, shortlist=shortlist)
        timing = measure_time(run_kmeans, repeat_count=1)
        notes = f"inertia ratio {compute_inertia(timing.result.centres) / baseline_inertia:.3f}"
        workload = f"k-means, {name}, {len(samples):,} into 4,096"
        yield BenchmarkResult(workload, timing, "faiss", seconds, notes)


def _pool_ground_truth(inputs, image_count):
    """Return the classifier's vectors [N, D] and the labels of the images' ground-truth boxes."""
    classifier = inputs.model.classifier
    vectors, labels = [], []
    for path in inputs.image_paths[:image_count]:
        annotation = read_annotation(path.parents[1] / "Annotations" / f"{path.stem}.xml")
        encoding = classifier.join_encodings(classifier.encode([inputs.load_image(path)]))
        boxes = torch.tensor(annotation.boxes, dtype=torch.float32, device=inputs.device)
        chunks = classifier.pool_boxes(encoding, 0, boxes)
        vectors += [chunk.half() for chunk in chunks]
        labels += map(classifier.classes.index, annotation.names)
    return torch.cat(vectors), labels


def measure_linear_svm(inputs):
    baseline = import_baseline("sklearn.svm").LinearSVC(loss="hinge", tol=0.01)
    vectors, labels = _pool_ground_truth(inputs, 400)
    targets = F.one_hot(torch.tensor(labels), CLASS_COUNT)
    timing = measure_time(lambda: LinearSVM(tol=1e-3).fit(vectors, targets), repeat_count=1)
    sparse_vectors = sparse.vstack(
        [sparse.csr_matrix(chunk.double().cpu().numpy()) for chunk in vectors.split(100)]
    )
    seconds = measure_on_all_cores(lambda: baseline.fit(sparse_vectors, labels), repeat_count=1)
    signs = 2 * targets[:, baseline.classes_] - 1
    margins = signs * torch.tensor(baseline.decision_function(sparse_vectors))
    baseline_objective = (1 - margins).clamp(min=0).sum() + (baseline.coef_**2).sum() / 2
    objective_ratio = timing.result.report.objective.sum().cpu() / baseline_objective
    workload = f"{CLASS_COUNT} linear SVMs, {len(vectors):,} x {vectors.shape[1]:,}"
    notes = f"objective ratio {objective_ratio:.3f}"
    yield BenchmarkResult(workload, timing, "liblinear", seconds, notes)


def measure_rbf_svm(inputs):
    sklearn_svm = import_baseline("sklearn.svm")
    for count in (2000, 20_000):
        features = torch.randn(count, 46) * torch.tensor([1, 1] + [0.2] * 44)
        labels = features[:, 0] + features[:, 1] ** 2 / 2 + torch.randn(count) > 2
        device_features = features.to(inputs.device)
        svm = RBFSVM(gamma=0.05, tol=1e-3)
        baseline = sklearn_svm.SVC(gamma=0.05, cache_size=2000)

        timing = measure_time(partial(svm.fit, device_features, labels), repeat_count=1)
        seconds = measure_time(partial(baseline.fit, features, labels), repeat_count=1).seconds
        workload = f"RBF SVM fit, {count:,} x 46"
        yield BenchmarkResult(workload, timing, "libsvm", seconds, SINGLE_THREADED)

        timing = measure_time(partial(svm, device_features), repeat_count=3)
        run_baseline = partial(baseline.decision_function, features.numpy())
        seconds = measure_on_all_cores(run_baseline, repeat_count=1)
        yield BenchmarkResult(f"RBF SVM predict, {count:,} x 46", timing, "libsvm", seconds)


def _make_random_detections(count):
    corners = torch.rand(count, 2) * 200
    return {
        "boxes": torch.cat([corners, corners + 100 + torch.rand(count, 2) * 100], 1),
        "scores": torch.rand(count),
        "labels": torch.randint(CLASS_COUNT, (count,)),
    }


def _compute_average_precision(detections, targets):
    metric = VOCAveragePrecision(CLASS_COUNT)
    metric.update(detections, targets)
    return metric.compute()


def measure_average_precision(inputs):
    for image_count in (500, 5000):
        detections = [_make_random_detections(100) for _ in range(image_count)]
        targets = [_make_random_detections(3) for _ in range(image_count)]
        run_baseline = make_coco_evaluator(detections, targets, CLASS_COUNT)
        seconds = measure_time(run_baseline, repeat_count=1).seconds
        run_metric = partial(_compute_average_precision, detections, targets)
        timing = measure_time(run_metric, repeat_count=3)
        workload = f"AP of {100 * image_count:,} detections"
        yield BenchmarkResult(workload, timing, "pycocotools", seconds, SINGLE_THREADED)


def measure_other_ops(inputs):
    """Time the ops that have no installable baseline."""
    image, detector = inputs.images[0], inputs.model.detector
    descriptors, points = ops.dense_sift(image)
    codes = ops.llc_encode(descriptors, _sample_rows(descriptors, PAPER_WORD_COUNT))
    (candidates,) = detector([image])
    boxes, scores, labels = (candidates[key][:100] for key in ("boxes", "scores", "labels"))
    # 20 classes of 3 components and 8 parts, on the finest pyramid level.
    parts = ops.Parts(
        torch.randn(60, 8, 32, 6, 6, device=inputs.device),
        torch.randint(6, (60, 8, 2), device=inputs.device),
        torch.tensor([0.01, 0, 0.01, 0], device=inputs.device).repeat(60, 8, 1),
    )
    level = ops.hog(image, 4)[None]
    maps = torch.rand(96, 92, 123, device=inputs.device)
    costs = torch.rand(96, 4, device=inputs.device)
    functions = {
        "`feature_pyramid`": partial(ops.feature_pyramid, image),
        "`score_parts`, 480 filters on the finest level": partial(ops.score_parts, level, parts),
        "`distance_transform`, 96 maps of that level": partial(ops.distance_transform, maps, costs),
        f"`supporting_regions`, {len(boxes)} boxes": partial(
            ops.supporting_regions, boxes, scores, labels, points
        ),
        f"`spm_pool`, {len(boxes)} boxes": partial(
            ops.spm_pool, codes, points, boxes, PAPER_WORD_COUNT
        ),
    }
    for workload, function in functions.items():
        yield BenchmarkResult(workload, measure_time(function, repeat_count=3))
