"""The fields that choose tokens, as a request or a model's settings give them."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Penalty = Annotated[float, Field(ge=-2, le=2)]


class SamplingFields(BaseModel):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**63)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


class DefaultSampling(SamplingFields):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)
