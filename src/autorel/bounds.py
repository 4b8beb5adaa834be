"""Numbers with the range that msgspec checks when it reads a setting."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Depth = Annotated[int, Meta(ge=1, le=1_000_000)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e300)]
Positive = Annotated[float, Meta(gt=0, le=1e300)]
