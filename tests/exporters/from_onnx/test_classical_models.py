"""Models of scikit-learn, LightGBM and XGBoost as their converters write them, and forests written by hand."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from skl2onnx import to_onnx
from sklearn import (
    ensemble,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline
from support.onnx_files import check, floats, node, saved, varying

import stillgraph

ROWS = floats(200, 5)
AMOUNTS = ROWS[:, 0] * ROWS[:, 1] + ROWS[:, 2]
GOALS = {"amount": AMOUNTS, "two": (AMOUNTS > 0) * 4 + 3, "three": np.digitize(AMOUNTS, [-0.5, 0.5])}
FEW = {"n_estimators": 7, "random_state": 0}
CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(**FEW),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**FEW),
    "adaboost": lambda: ensemble.AdaBoostClassifier(**FEW),
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "linear svm": lambda: svm.LinearSVC(),
    "svm": lambda: svm.SVC(),
    "svm with probabilities": lambda: svm.SVC(kernel="poly", probability=True, random_state=0),
    "bayes": lambda: naive_bayes.GaussianNB(),
    "neighbours": lambda: neighbors.KNeighborsClassifier(),
    "network": lambda: neural_network.MLPClassifier(8, max_iter=20, random_state=0),
}
REGRESSORS = {
    "forest": lambda: ensemble.ExtraTreesRegressor(**FEW),
    "ridge": lambda: make_pipeline(impute.SimpleImputer(), preprocessing.MinMaxScaler(), linear_model.Ridge()),
    "svm": lambda: svm.SVR(),
    "sigmoid svm": lambda: svm.NuSVR(kernel="sigmoid", gamma=0.01),
    "one class": lambda: svm.OneClassSVM(),
    "isolation": lambda: ensemble.IsolationForest(**FEW),
    "bins": lambda: make_pipeline(preprocessing.Binarizer(), linear_model.LinearRegression()),
}
pytestmark = pytest.mark.filterwarnings("ignore")


def converted(model, path, **options):
    model = to_onnx(model, ROWS[:1], target_opset={"": 17, "ai.onnx.ml": 3}, **options)
    onnx.save(model, source := path.with_name("source.onnx"))
    return source


def unseen(with_gaps=False):
    rows = [floats(n, 5, seed=1) * scale for n, scale in ((6, 1), (1, 1), (12, 3))]
    if with_gaps:
        rows[2][::2, 1], rows[2][1::3, 0], rows[2][5], rows[2][7], rows[2][9] = np.nan, np.nan, 0, np.inf, -np.inf
    return [{"X": x} for x in rows]


@pytest.mark.parametrize("goal", ["two", "three"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name, goal, path):
    model = CLASSIFIERS[name]().fit(ROWS, GOALS[goal])
    options = {} if "linear svm" in name else {"options": {"zipmap": False}}
    check(converted(model, path, **options), unseen(), path, **varying(X=0))


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors(name, path):
    check(converted(REGRESSORS[name]().fit(ROWS, AMOUNTS), path), unseen(), path, **varying(X=0))


@pytest.mark.parametrize("name", ["forest", "logistic", "svm with probabilities", "bayes"])
def test_labels_that_are_text_and_a_map_of_scores(name, path):
    model = CLASSIFIERS[name]().fit(ROWS, np.array(["low", "médium", "high"])[GOALS["three"]])
    source, rows = converted(model, path), floats(40, 5, seed=2)
    stillgraph.export(source, (rows[:2],), path, dynamic_batch=True)
    run, (labels, maps) = stillgraph.load(path), ort.InferenceSession(source).run(None, {"X": rows})
    assert run.classes == ["high", "low", "médium"]
    for (label, scores), name_, by_name in zip(run(rows), labels, maps, strict=True):
        assert run.classes[label.item()] == name_
        np.testing.assert_allclose(scores[0], [by_name[x] for x in run.classes], atol=1e-5)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_libraries_with_missing_values(library, goal, path):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    kind, rows = "Regressor" if goal == "amount" else "Classifier", np.where(floats(200, 5, seed=3) > 1, np.nan, ROWS)
    wanted = GOALS[goal] if goal == "amount" else np.unique(GOALS[goal], return_inverse=True)[1]
    types = [("X", FloatTensorType([None, 5]))]
    if library == "lightgbm":
        model = getattr(lightgbm, f"LGBM{kind}")(**FEW, verbose=-1, n_jobs=1).fit(rows, wanted)
        file = onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=False)
    else:
        model = getattr(xgboost, f"XGB{kind}")(**FEW, n_jobs=1).fit(rows, wanted)
        file = onnxmltools.convert_xgboost(model, initial_types=types)
    onnx.save(file, source := path.with_name("source.onnx"))
    check(source, unseen(with_gaps=True), path, **varying(X=0))


def test_a_map_of_scores_over_classifiers_of_two_classes(path):
    model = multiclass.OneVsOneClassifier(svm.LinearSVC()).fit(ROWS, GOALS["three"] + 5)
    stillgraph.export(source := converted(model, path), (ROWS[:40],), path)
    run, (labels, maps) = stillgraph.load(path), ort.InferenceSession(source).run(None, {"X": ROWS[40:80]})
    assert run.classes == ["5", "6", "7"] and run(ROWS[40:80])[0].tolist() == labels.tolist()
    np.testing.assert_allclose(run(ROWS[40:80])[1], [list(row.values()) for row in maps], atol=1e-5)


def test_functions_of_another_opset_without_types(path):
    onnx.save(to_onnx(impute.KNNImputer().fit(ROWS[:30, :2]), ROWS[:1, :2]), source := path.with_name("source.onnx"))
    feeds = [{"X": np.where(np.eye(6, 2, -n, bool), np.nan, floats(6, 2, seed=n))} for n in (0, 3, 6)]
    check(source, feeds, path)


def test_a_target_without_a_vote_gets_no_base(path):
    forest, feed = stumps("LEQ", 0, [0.0, 1.0]), {"X": floats(6, 1)}
    next(x for x in forest.attribute if x.name == "target_ids").ints[:] = [0] * 4
    forest.attribute.append(onnx.helper.make_attribute("base_values", [0.5, 0.25]))
    check(saved(path, forest, feed), [feed], path)


def stumps(mode, takes_nan, thresholds):
    """One for each threshold, which gives 1 to its own target if its test holds."""
    count = len(thresholds)
    return node(
        "ml:TreeEnsembleRegressor",
        "X",
        n_targets=count,
        nodes_treeids=np.repeat(range(count), 3),
        nodes_nodeids=[0, 1, 2] * count,
        nodes_featureids=[0] * 3 * count,
        nodes_values=np.repeat(np.float32(thresholds), 3),
        nodes_modes=[f"BRANCH_{mode}", "LEAF", "LEAF"] * count,
        nodes_truenodeids=[1, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 0] * count,
        nodes_missing_value_tracks_true=[takes_nan] * 3 * count,
        target_treeids=np.repeat(range(count), 2),
        target_nodeids=[1, 2] * count,
        target_ids=np.repeat(range(count), 2),
        target_weights=[1.0, 0.0] * count,
    )


@pytest.mark.parametrize("takes_nan", [0, 1])
@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_each_comparison_at_its_edges(mode, takes_nan, path):
    edges = np.float32([0, 1.5, -2, np.inf, -np.inf])
    beside = [np.nextafter(edges, np.float32(side)) for side in (np.inf, -np.inf)]
    feed = {"X": np.concatenate([edges, *beside, np.float32([np.nan, -0.0])])[:, None]}
    check(saved(path, stumps(mode, takes_nan, edges), feed), [feed], path)


def test_a_deep_tree_is_not_filled_up(path):
    rows = np.float32(1.5 ** np.arange(60))[:, None].repeat(5, 1)
    model = tree.DecisionTreeRegressor().fit(rows, 3.0 ** np.arange(60))
    assert model.get_depth() > 20
    check(converted(model, path), [{"X": rows[:12]}, {"X": rows[::5]}], path)
    assert max(np.prod(x.dims) for x in onnx.load(path).graph.initializer) <= 4 * model.tree_.node_count


def test_the_ensemble_of_version_5_with_sets(path):
    def tensor(values, dtype=np.float32):
        return onnx.numpy_helper.from_array(np.array(values, dtype))

    forest = node(
        "ml:TreeEnsemble",
        "X",
        n_targets=2,
        tree_roots=[0],
        nodes_modes=tensor([0, 6], np.uint8),
        nodes_featureids=[0, 1],
        nodes_splits=tensor([0.5, 0]),
        nodes_truenodeids=[1, 0],
        nodes_trueleafs=[0, 1],
        nodes_falsenodeids=[2, 1],
        nodes_falseleafs=[1, 1],
        membership_values=tensor([1, 4, np.nan]),
        leaf_targetids=[0, 1, 0],
        leaf_weights=tensor([1, 2, 3]),
    )
    feed = {"X": np.float32([[0, 1], [0, 2], [0, 4], [1, 1], [np.nan, 4]])}
    check(saved(path, forest, feed, ml=5), [feed], path)


@pytest.mark.parametrize(
    "encoder",
    [
        node("ml:OneHotEncoder", "X", cats_int64s=[3, 1, -1]),
        node("ml:LabelEncoder", "X", keys_floats=[1.0, 3.0], values_int64s=[7, 9], default_int64=-5),
        node("ml:Imputer", "X", imputed_value_floats=[8.0, 9.0], replaced_value_float=3.0),
        node("ml:FeatureVectorizer", "X X", inputdimensions=[1, 3]),
        *(node("ml:Normalizer", "X", norm=norm) for norm in ("MAX", "L1", "L2")),
    ],
)
def test_encoders(encoder, path):
    feeds = [{"X": np.float32(rows)} for rows in ([[1, 3], [-1, 2.5]], [[0, 0], [-3, -1], [3, 3]])]
    check(saved(path, encoder, feeds[0]), feeds, path, **varying(X=0))
