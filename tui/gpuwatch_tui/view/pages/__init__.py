"""One module for each page. `base.Page` says what a page can do."""

# Each is "module:class". The view opens on the first, and the footer and the help keep this order.
PAGES = [
    "overview:OverviewPage",
    "gpus:GpusPage",
    "ranks:RanksPage",
    "profile:ProfilePage",
    "events:EventsPage",
    "processes:ProcessesPage",
    "model:ModelPage",
    "metrics:MetricsPage",
    "findings:FindingsPage",
    "runs:RunsPage",
    "help:HelpPage",
]
