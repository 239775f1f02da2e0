"""Server settings. Each field is also read from the environment variable GRIDARENA_<NAME>."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gridarena.evaluator.parallel import count_usable_cores
from gridarena.server.errors import ApiError, format_validation_error

ENV_PREFIX = "GRIDARENA_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, validate_default=True)

    data: Path = Path("data")
    bind: str = "127.0.0.1:8000"
    site_name: str = "GridArena"
    public_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+(/\S*)?$")
    proxies: int = Field(default=0, ge=0)
    workers: int = Field(default_factory=lambda: min(max(count_usable_cores(), 2), 8), ge=0)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    web_workers: int = Field(default=2, ge=1)
    max_upload_mb: float = Field(default=100, gt=0)
    lease_seconds: float = Field(default=8, gt=0)
    paused_memory_mb: float = Field(default=2048, gt=0)
    trust_uploads: bool = False
    database_url: str | None = None
    storage_url: str | None = Field(default=None, pattern=r"^s3://\S+$")
    broker_url: str | None = Field(default=None, pattern=r"^rediss?://\S+$")
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: str | None = None

    @field_validator("data")
    @classmethod
    def _resolve_data_directory(cls, data: Path) -> Path:
        return data.expanduser().resolve()

    @property
    def max_upload_bytes(self) -> int:
        return int(self.max_upload_mb * 1e6)

    def as_environment(self) -> dict[str, str]:
        """Return the environment variables that pass these settings to a child process."""
        return {ENV_PREFIX + name.upper(): str(value) for name, value in self if value is not None}


def load_settings(**overrides: Any) -> Settings:
    """Read the settings from the environment. An override that is not None takes precedence."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        raise ApiError(f"Invalid setting. {format_validation_error(error)}") from None
