from tests.support.operator import proxy, site

__all__ = ["proxy", "site"]
