"""Fill templates such as "{house} {street}, {place.ward}". docs/recipes.md lists the built-in fields."""

import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from faker import Faker
from faker.config import AVAILABLE_LOCALES

from handwriting.text.config import TextConfig
from handwriting.text.vocabulary import load_vocabulary
from handwriting.unicode import capitalize_word
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_random, sample_seed

_FIELD_PATTERN = re.compile(r"\{([^{}]*)\}")
_NUMBER_FIELD_PATTERN = re.compile(r"number:(\d{1,18})-(\d{1,18})")
_UNIT_PREFIX_PATTERN = re.compile(r"^(Phường|Quận) (?=\d+$)")
_FAKER_FIELDS = (
    *("name", "first_name", "first_name_female", "first_name_male", "middle_name", "last_name"),
    *("street_name", "street_address", "city", "postcode", "company", "job", "phone_number", "license_plate"),
)


class AdministrativeUnit(NamedTuple):
    """A Vietnamese ward with its district and province, each with its prefix ("Xã Vĩnh Hảo") and without it."""

    ward: str
    district: str
    province: str
    ward_name: str
    district_name: str
    province_name: str


type _SelectedUnits = dict[str, AdministrativeUnit]  # shared by the fields of one line, so that they are consistent
type _FieldSampler = Callable[[np.random.Generator, _SelectedUnits], str]


@cache
def load_administrative_units(*, urban_only: bool) -> list[AdministrativeUnit]:
    """Return all wards, or with `urban_only` those titled "Phường", as before the 2025 mergers."""
    # Open the database directly, because importing the package loads its geocoders.
    database_path = distribution("vietnamadminunits").locate_file("vietnamadminunits/data/dataset.db")
    with closing(sqlite3.connect(str(database_path))) as connection:
        rows = connection.execute(
            "SELECT ward, district, province, wardShort, districtShort, provinceShort FROM admin_units_legacy"
            " WHERE ward IS NOT NULL AND (wardType = 'Phường' OR NOT ?) ORDER BY wardCode",
            (urban_only,),
        )
        # The short names of numbered units keep their prefix, which would give "P. Phường 12".
        return [AdministrativeUnit(*row[:3], *(_UNIT_PREFIX_PATTERN.sub("", name) for name in row[3:])) for row in rows]


class TemplateEngine:
    """Fills templates from the built-in fields and from `config.fields`, which may refer to each other."""

    def __init__(self, config: TextConfig) -> None:
        self._config = config
        self._samplers: dict[str, _FieldSampler] = {}
        dependencies = {name: set(_FIELD_PATTERN.findall(" ".join(options))) for name, options in config.fields.items()}
        try:
            TopologicalSorter(dependencies).prepare()
        except CycleError as error:
            raise UserError(f"text.fields: circular reference {' > '.join(error.args[1])}; remove it") from None

    def resolve_fields(self, template: str) -> None:
        """Resolve the fields of `template` recursively, raising on an unknown one. Call before `fill_template`."""
        for field in _FIELD_PATTERN.findall(template):
            if field not in self._samplers:
                self._samplers[field] = self._build_sampler(field)

    def fill_template(self, template: str, rng: np.random.Generator, selected_units: _SelectedUnits) -> str:
        """Replace each field of `template` with a random value. `selected_units` starts empty for each line."""
        return _FIELD_PATTERN.sub(lambda match: self._samplers[match[1]](rng, selected_units), template)

    @cached_property
    def _faker(self) -> Faker:
        if self._config.locale not in AVAILABLE_LOCALES:
            raise UserError(f"text.locale: Faker has no locale '{self._config.locale}'; use one such as vi_VN")
        return Faker(self._config.locale)

    def _sample_faker_value(self, method: str, rng: np.random.Generator) -> str:
        self._faker.seed_instance(sample_seed(rng))
        return str(self._faker.format(method))

    def _build_sampler(self, field: str) -> _FieldSampler:
        group, _, attribute = field.partition(".")
        if options := self._config.fields.get(field):
            self.resolve_fields(" ".join(options))
            return lambda rng, selected: self.fill_template(choose_random(rng, options), rng, selected)
        if (bounds := _NUMBER_FIELD_PATTERN.fullmatch(field)) and int(bounds[1]) <= int(bounds[2]):
            return lambda rng, _: str(rng.integers(int(bounds[1]), int(bounds[2]) + 1)).zfill(len(bounds[1]))
        if field in ("word", "Word"):
            vocabulary = load_vocabulary(self._config.language, self._config.characters)
            if field == "Word":
                return lambda rng, _: capitalize_word(vocabulary.sample_word(rng), vocabulary.language)
            return lambda rng, _: vocabulary.sample_word(rng)
        if group in ("place", "town") and attribute in AdministrativeUnit._fields:
            units = load_administrative_units(urban_only=group == "town")
            return lambda rng, selected: str(getattr(selected.setdefault(group, choose_random(rng, units)), attribute))
        if field == "place_name":
            units = load_administrative_units(urban_only=False)
            names = [unit.ward_name for unit in units if not unit.ward_name[-1].isdigit()]
            return lambda rng, _: choose_random(rng, names)
        if group == "faker" and attribute in _FAKER_FIELDS and hasattr(self._faker, attribute):
            return lambda rng, _: self._sample_faker_value(attribute, rng)
        raise UserError(f"text: unknown template field '{{{field}}}'; define it under text.fields")
