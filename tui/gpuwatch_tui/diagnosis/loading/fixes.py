"""Lists the fixes for a wait on a loader, each with what it buys."""

from dataclasses import replace
from typing import Final

from gpuwatch_tui import units
from gpuwatch_tui.diagnosis.finding import culprit, fix_at, short_name
from gpuwatch_tui.diagnosis.fix import Fix
from gpuwatch_tui.diagnosis.loading.feed import BYTE_S, Feed
from gpuwatch_tui.diagnosis.loading.forecast import Forecast, Setup
from gpuwatch_tui.model.sites import SiteTotal, by_call, deepest_call, seconds_in

_MOST_WORKERS: Final = 32
_NEARLY_IDLE: Final = 0.35  # A core that is busy for no more than this counts as idle.
_OFTEN_BLOCKED: Final = 0.25
_NEARLY_BEST: Final = 0.97  # Fewer workers are chosen if they give this much of the best speed.
# Dropping the workers changes more than keeping them does, so it must buy clearly more.
_NO_WORKERS_PREFERENCE: Final = 0.85
_NEW_CODE_PREFERENCE: Final = 0.6  # This is for a setting that needs a change to the script too.
_MOST_OF_A_FUNCTION: Final = 0.85
_ROWS_OF_TENSORS: Final = "TensorDataset.__getitem__"
_FEW_TENSORS: Final = 4
_MANY_OBJECTS: Final = 1000
_OBSTACLES: Final = {
    "unsharded": "Workers could repeat your data: this IterableDataset shows no sign of sharding",
    "device": "Workers cannot help, because the batches are made on a GPU",
    "daemon": "Workers cannot help, because a daemonic process may not start any",
}


def settings_fixes(feed: Feed) -> list[Fix]:
    """Returns the changes of settings that would help."""
    return restart_fixes(feed) + pace_fixes(feed)


def pace_fixes(feed: Feed) -> list[Fix]:
    """Returns those that would have batches ready sooner."""
    forecast = Forecast(feed)
    return _sure(feed, wider_affinity(feed), _more_workers(forecast), _one_long_pass(forecast))


def restart_fixes(feed: Feed) -> list[Fix]:
    """Returns those that would spare the costs of starting passes and workers."""
    forecast = Forecast(feed)
    return _sure(feed, _one_iterator(forecast), _kept_workers(forecast), _no_workers(forecast))


def _sure(feed: Feed, *fixes: Fix | None) -> list[Fix]:
    """Leaves out a fix whose forecast gain is so small that it could as well be a loss."""
    return [fix for fix in fixes if fix is not None and feed.case.matters(2 * fix.saved_s)]


def _saved_s(forecast: Forecast, setup: Setup) -> float:
    """Returns what a setup buys. A wait that the forecast cannot explain is taken to stay."""
    feed, today_s = forecast.feed, forecast.seconds(forecast.today)
    if not feed.workers:
        return feed.seconds - forecast.seconds(setup)
    saved_s = min(feed.seconds, today_s) * (1 - forecast.seconds(setup) / today_s)
    return min(saved_s, feed.wait_s + feed.crowded_out_s)


def _one_iterator(forecast: Forecast) -> Fix | None:
    feed = forecast.feed
    if not feed.restarts_for_each_batch:
        return None
    saved_s = feed.sampler_s + (feed.dropping_s if feed.is_for_training else 0.0)
    if feed.workers:
        # In each pass, every worker has loaded a batch, and all but one were thrown away.
        once = replace(forecast.today, passes=0, starts=0, loading_share=1 / feed.workers)
        saved_s += feed.seconds - forecast.seconds(once)
    advice = "Call iter() on the loader once, and keep the iterator: now every batch restarts it."
    return Fix(advice, saved_s, is_forecast=True)


def _kept_workers(forecast: Forecast) -> Fix | None:
    feed = forecast.feed
    # Validation's first start stays, and training's is a part of start-up.
    avoided = feed.starts if feed.is_for_training else feed.starts - 1
    if avoided <= 0 or feed.restarts_for_each_batch:
        return None
    workers = units.count(feed.workers, "worker")
    advice = f"Set persistent_workers=True, to keep the {workers} between epochs."
    if feed.is_made_anew:
        keep = "" if feed.use.persistent_workers else ", and turn on its persistent_workers"
        advice = f"Make the DataLoader once{keep}: each new one starts its {workers} again."
    return Fix(advice, feed.starting_s * avoided / feed.starts, is_forecast=True)


def _one_long_pass(forecast: Forecast) -> Fix | None:
    feed = forecast.feed
    if not (feed.is_for_training and feed.workers) or feed.restarts_for_each_batch:
        return None
    saved_s = _saved_s(forecast, replace(forecast.today, passes=0, starts=0))
    advice = (
        "Use a sampler that repeats, to run all epochs as one: each epoch now starts with a wait."
    )
    return Fix(advice, saved_s, is_forecast=True, preference=_NEW_CODE_PREFERENCE)


def wider_affinity(feed: Feed) -> Fix | None:
    """Returns the fix for workers that are held to fewer cores than they could use."""
    cores, forecast = feed.use.worker_cores, Forecast(feed)
    if not cores or cores >= min(feed.workers, feed.case.cores or 0):
        return None
    advice = f"Widen the workers' CPU affinity to the job's {units.number(feed.case.cores)} cores."
    saved_s = _saved_s(forecast, replace(forecast.today, worker_cores=None))
    return Fix(advice, saved_s, is_forecast=True)


def _spare_cores(forecast: Forecast) -> float:
    """Returns the cores that more workers could have without taking any from the loop."""
    feed = forecast.feed
    idle = feed.case.idle_cores or 0.0
    if forecast.threads > 1:  # Its threads wait for each other, so each needs a core to itself.
        return max(0.0, min(idle, forecast.free_cores - forecast.threads - feed.workers))
    return idle


def _has_no_spare_core(forecast: Forecast) -> bool:
    return forecast.feed.case.idle_cores is not None and _spare_cores(forecast) + _NEARLY_IDLE < 1


def _more_workers(forecast: Forecast) -> Fix | None:
    feed, today = forecast.feed, forecast.today
    if feed.use.obstacle or feed.restarts_for_each_batch or not feed.loading_s:
        return None
    spare = _spare_cores(forecast) + _NEARLY_IDLE
    computing = 1.0  # This is the share of a core that each worker takes.
    if feed.blocked_s > _OFTEN_BLOCKED * feed.loading_s:
        computing = max(feed.computing_s / feed.loading_s, _NEARLY_IDLE / _MOST_WORKERS)
    most = feed.workers + int(spare / computing)
    if not feed.workers and most and feed.case.window.last.device_timed:
        most += 1  # The core that the loop loads on comes free too.
    can_keep = feed.passes > 1 and not feed.is_made_anew
    starts = feed.passes if feed.is_made_anew else int(_pays_first_start(feed))
    setups = [
        replace(today, workers=workers, starts=starts if can_keep else max(starts, feed.passes))
        for workers in range(max(1, feed.workers), min(most, _MOST_WORKERS) + 1)
    ]
    if not setups:
        return None
    times_s = [forecast.seconds(setup) for setup in setups]
    shortest_s = min(times_s)
    setup = next(s for s, t in zip(setups, times_s, strict=True) if shortest_s >= _NEARLY_BEST * t)
    if setup.workers == feed.workers:
        return None
    advice = f"Raise num_workers from {feed.workers} to {setup.workers}"
    if can_keep and not feed.use.persistent_workers:
        restarting = replace(setup, starts=feed.passes)
        if forecast.seconds(setup) < _NEARLY_BEST * forecast.seconds(restarting):
            advice += ", with persistent_workers=True"
        else:
            setup = restarting
    if feed.use.is_iterable and setup.workers > 1:
        advice += f", and give the dataset at least {setup.workers} shards"
    saved_s = _saved_s(forecast, setup)
    # The costs of workers vary between machines, so the gain must survive twice as much.
    if saved_s < forecast.starting_s(setup) + (0 if feed.workers else feed.handover_s):
        return None
    return Fix(f"{advice}: {_why_workers_help(feed, int(spare))}.", saved_s, is_forecast=True)


def _pays_first_start(feed: Feed) -> bool:
    """Whether the workers' first start counts against the gain. A running job goes on for long."""
    return not feed.workers and feed.case.window.process.is_over


def _why_workers_help(feed: Feed, idle_cores: int) -> str:
    if feed.blocked_s > feed.computing_s or not idle_cores:
        waits_for = "for storage" if feed.read_bytes_per_s else "without using the CPU"
        return f"loading often waits {waits_for}"
    return "1 core is idle" if idle_cores == 1 else f"{idle_cores} cores are idle"


def _no_workers(forecast: Forecast) -> Fix | None:
    feed = forecast.feed
    if not feed.workers or not feed.loading_s:
        return None
    saved_s = feed.seconds - forecast.seconds(replace(forecast.today, workers=0))
    # It is sure only where the workers' own costs, as measured, outweigh the loading.
    if feed.starting_s + feed.handover_s + feed.sending_s <= feed.loading_s:
        return None
    advice = f"Lower num_workers from {feed.workers} to 0"
    if feed.use.persistent_workers or not feed.use.forks:
        advice += ", and drop the options that need workers"
    advice += ": the workers cost more time than the loading itself."
    if feed.use.has_worker_init:
        advice += " Its worker_init_fn will no longer run."
        return Fix(advice, saved_s, is_forecast=True, preference=_NEW_CODE_PREFERENCE)
    return Fix(advice, saved_s, is_forecast=True, preference=_NO_WORKERS_PREFERENCE)


def fewer_workers(feed: Feed, workers: int) -> Fix | None:
    """Returns the fix for workers that crowd the loop, if so few of them would keep up."""
    forecast = Forecast(feed)
    saved_s = feed.seconds - forecast.seconds(replace(forecast.today, workers=workers))
    advice = f"Lower num_workers from {feed.workers} to {workers}: each rank starts that many."
    fix = Fix(advice, min(saved_s, feed.crowded_out_s), is_forecast=True)
    return fix if workers < feed.workers and _sure(feed, fix) else None


def cheaper_loading(feed: Feed) -> Fix | None:
    """Returns the rewrite of the costliest line, in the sampler or in the making of batches."""
    if feed.sampler_s > feed.wait_s / 2 and not feed.restarts_for_each_batch:
        return _cheaper_sampler(feed)
    fix = cheaper_line(feed.loading_sites, feed.loading_s)
    if fix is None or not feed.loading_s:
        return None
    forecast = Forecast(feed)
    saved_s = fix.saved_s
    if feed.workers:
        left = replace(forecast.today, loading_share=1 - saved_s / feed.loading_s)
        saved_s = max(0.0, feed.seconds - forecast.seconds(left))
    advice = fix.advice
    if feed.use.obstacle:
        advice = f"{advice} {_OBSTACLES[feed.use.obstacle]}."
    elif feed.computing_s > feed.blocked_s and _has_no_spare_core(forecast):
        advice = f"{advice} More workers would not help: no core is idle."
    return replace(fix, advice=advice, saved_s=min(saved_s, feed.wait_s + feed.crowded_out_s))


def _cheaper_sampler(feed: Feed) -> Fix:
    what = "the sampler"
    if (blame := culprit(feed.sampler_sites)) is not None:
        where = short_name(deepest_call(blame.parts).name) if blame.hands_over else fix_at(blame)
        what += f" ({where})"
    advice = f"Make {what} cheaper. Workers cannot help: it runs in the main process."
    return Fix(advice, feed.sampler_s)


def cheaper_line(totals: list[SiteTotal], whole_s: float) -> Fix | None:
    """Names the costliest line, or its function, and promises no more than that one's share."""
    blame = culprit(totals)
    if blame is None:
        return None
    advice, part_s = _rewrite_of_a_call(blame) if blame.hands_over else _rewrite(blame, totals)
    return Fix(advice, whole_s * part_s / seconds_in(totals))


def _rewrite(line: SiteTotal, totals: list[SiteTotal]) -> tuple[str, float]:
    """Returns the advice for a line of the script's, and the sampled time that it is about."""
    place, what, part_s = line.site.place, fix_at(line), line.seconds
    function_s = seconds_in(
        total
        for total in totals
        if (total.site.place.file, total.site.place.function) == (place.file, place.function)
    )
    if line.site.scope == "function" and part_s < _MOST_OF_A_FUNCTION * function_s:
        what, part_s = f"{place.function} ({what})", function_s
    return f"Make {what} cheaper, or cache its result.", part_s


def _rewrite_of_a_call(line: SiteTotal) -> tuple[str, float]:
    """Does the same for a line that only sets a library's loading going."""
    calls = [call.name for part in line.parts for call in part.site.inside]
    if any(name.endswith(_ROWS_OF_TENSORS) for name in calls):
        return "Slice whole batches from the tensors, instead of item by item.", line.seconds
    costliest = by_call(line.parts)[0]
    advice = f"Give {fix_at(costliest)} less to do, or cache its results if they repeat."
    return advice, costliest.seconds


def lighter_batches(feed: Feed) -> Fix:
    """Returns the change to a batch that would shorten its handover."""
    batch, handover_s = feed.use.batch, feed.lost_to_handover_s
    if batch is None:
        return Fix("Put fewer, larger tensors in a batch.", handover_s)
    if batch.tensors > _FEW_TENSORS:
        advice = f"Join a batch's {batch.tensors:,} tensors into a few, in its collate_fn."
        return Fix(advice, handover_s * (1 - _FEW_TENSORS / 2 / batch.tensors))
    if batch.objects > _MANY_OBJECTS:
        advice = f"Turn a batch's {batch.objects:,} Python objects into tensors, in its collate_fn."
        return Fix(advice, handover_s)
    if batch.size_bytes * feed.batches * BYTE_S > handover_s / 4:
        advice = (
            f"Halve the {units.size(batch.size_bytes)} in each batch, say with a smaller dtype."
        )
        return Fix(advice, handover_s / 2)
    return Fix("Double the batch size, so that workers send half as many batches.", handover_s / 2)
