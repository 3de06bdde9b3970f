"""Which operators outside ONNX's standard are read, and what in a file cannot be. Needs no torch."""

from __future__ import annotations

from pathlib import Path

import onnx

from stillgraph._base.errors import RefusalError
from stillgraph._onnx.files import all_nodes

STANDARD, ONNXRUNTIME, ML = ("", "ai.onnx"), "com.microsoft", "ai.onnx.ml"
_NAMES = {
    "": """Affine Crop DynamicSlice ImageScaler LayerNormalization MeanVarianceNormalization ParametricSoftplus Scale
        ScaledTanh SimplifiedLayerNormalization ThresholdedRelu""",
    ONNXRUNTIME: """Attention BiasGelu CDist DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul
        EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention
        MatMulIntegerToFloat MatMulNBits MultiHeadAttention QAttention QEmbedLayerNormalization QGemm QLinearAdd
        QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid
        QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
        SkipSimplifiedLayerNormalization""",
    ML: """ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer LabelEncoder LinearClassifier LinearRegressor
        Normalizer OneHotEncoder SVMClassifier SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier
        TreeEnsembleRegressor""",
}
EXTENSIONS = {(domain, name) for domain, names in _NAMES.items() for name in names.split()}


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD), default=0)


def is_standard(domain: str, op_type: str, opset: int) -> bool:
    """onnxruntime has some operators in the default domain before ONNX did, and some that ONNX never had."""
    if domain not in STANDARD or not onnx.defs.has(op_type, opset, ""):
        return False
    return ("", op_type) not in EXTENSIONS or not onnx.defs.get_schema(op_type, opset).deprecated


def require_known_operators(model: onnx.ModelProto, path: Path) -> None:
    opset = opset_of(model)
    for node in all_nodes(model.graph):
        domain = "" if node.domain in STANDARD else node.domain
        if not is_standard(domain, node.op_type, opset) and (domain, node.op_type) not in EXTENSIONS:
            where = f"of the domain {domain}" if domain else f"which opset {opset} lacks"
            raise RefusalError(
                f"{path} has the operator {node.op_type} {where}, in the node {node.name or node.output[0]}. "
                "Start from a file without it, such as one that no runtime has optimised for a machine."
            )
