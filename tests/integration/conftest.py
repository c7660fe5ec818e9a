from tests.support.pipeline import pipeline, proxy, sandbox

__all__ = ["pipeline", "proxy", "sandbox"]
