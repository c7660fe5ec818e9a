"""Made-up payments, and what the tests and benchmarks need to train tabular models on them and to ask Triton."""

from typing import Any

import numpy as np
import pandas as pd

NUMBERS = ["amount", "paid at", "age", "balance"]
CATEGORIES = ["country", "shop"]
_COUNTRIES, _SHOPS = ["BR", "DE", "JP", "NO", "US"], [5, 10, 20, 77]


def payments(count: int, seed: int = 0) -> tuple[pd.DataFrame, Any]:
    """Gives a table with gaps, timestamps, zeros, texts, numbered categories and truth values, and each row's risk."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "amount": random.lognormal(4, 1, count).round(2),
            "paid at": random.integers(1_700_000_000, 1_700_100_000, count),
            "age": random.integers(0, 60, count),
            "balance": random.normal(size=count) * (random.random(count) > 0.3),
            "country": random.choice(_COUNTRIES, count),
            "shop": random.choice(_SHOPS, count),
            "is_new": random.random(count) > 0.5,
        }
    )
    risk = np.log(table["amount"]) + table["age"] / 40 + table["balance"] + random.normal(-7, 0.5, count)
    risk += 1.5 * table["country"].isin(["BR", "JP"]) + (table["paid at"] > 1_700_050_000)
    risk += 1.0 * (table["shop"] == 20) + table["is_new"]
    for name in ("amount", "country"):
        table.loc[random.random(count) < 0.1, name] = np.nan
    return table, risk.to_numpy()


def with_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Gives the table as XGBoost and LightGBM take it."""
    return table.astype({"country": pd.CategoricalDtype(_COUNTRIES), "shop": pd.CategoricalDtype(_SHOPS)})


def tensors_of(table: pd.DataFrame, types: dict[str, str]) -> dict[str, Any]:
    """Gives a request for a model whose inputs have these types. LightGBM has an underscore for a space in a name."""
    request = {}
    for name, data_type in types.items():
        column = table[name if name in table else name.replace("_", " ")]
        if data_type in ("BYTES", "STRING"):
            request[name] = np.array([[b"" if pd.isna(each) else each.encode()] for each in column], object)
        else:
            request[name] = column.to_numpy(bool if data_type == "BOOL" else float)[:, None]
    return request
