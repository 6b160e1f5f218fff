"""Run a study: its design, its stages and its report, each a plain function.

    def design(model, settings): ...         # a table of labelled prompts
    def scores(run): run.table("scores", cm.measure, run.model, run.design, readout)
    def findings(results): yield Table(results.tables["scores"])

    Study("mine", "My study", design, [scores], [findings]).main()

Names load on first use, so that the command line starts without torch or pandas.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
