"""Studies that reproduce two papers through varkit's public interface.

Each is a TOML file and a module with `measure`, which gives a small result, and `draw`, which draws it.
"""

NAMES = ("lqg_by_time", "ipg", "kfold_variance", "kfold_kl", "mirage", "kfold_tables")
