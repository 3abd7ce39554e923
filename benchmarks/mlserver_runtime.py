"""The leanest runtime for MLServer: one booster's `inplace_predict`. It runs in MLServer's venv."""

import xgboost
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Booster(MLModel):
    async def load(self) -> bool:
        self._booster = xgboost.Booster({"nthread": 1}, model_file="model.ubj")
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        scores = self._booster.inplace_predict(NumpyCodec.decode_input(payload.inputs[0]))
        output = NumpyCodec.encode_output("predictions", scores)
        return InferenceResponse(model_name=self.name, outputs=[output])
