"""Studies that reproduce two papers through varkit's public interface.

Each is a module with `measure`, which gives a small result, and `draw`, which draws it. Its runs are set out
in a TOML file.
"""

NAMES = ("lqg_by_time", "estimators", "ipg", "kfold_variance", "kfold_kl", "mirage", "kfold_tables")
