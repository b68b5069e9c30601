import random

import pytest

from tests.support.recorded import MIB, RecordedNode

WEB = {"namespace": "shop", "pod": "web", "container": "app"}


async def test_a_burst_shows_in_every_scrape_of_the_next_minute(node):
    web = node.add_container("web")
    await node.run(10, lambda now: web.work(1 if 5 < now <= 5.3 else 0))
    for _ in range(2):
        scrape = node.scrape(scraper="prometheus")
        assert [each.labels for each in scrape.find("cgpulse_cpu_peak_cores")] == [{"id": "/"}, WEB]
        assert scrape.value("cgpulse_cpu_peak_cores", **WEB) == 1
        assert scrape.value("cgpulse_cpu_quantile_cores", q="0.95", **WEB) == 0
    await node.run(55)
    assert node.scrape().value("cgpulse_cpu_peak_cores", **WEB) == 1
    await node.run(1)
    assert node.scrape().value("cgpulse_cpu_peak_cores", **WEB) == 0


@pytest.mark.parametrize(
    ("samples", "seconds"),
    [
        ([(1, 1)] * 5 + [(1, 0)] + [(1, 1)] * 3, 0.5),
        ([(1, 1), (0, 0), (2, 2), (1, 1)], 0.4),  # The period's timer and the sampler's drift past each other.
        ([(1, 1), (1, 0)] * 5, 0.1),
        ([(3, 2)], 0.1),
        ([(1, 0)] * 5, 0),
    ],
)
async def test_a_run_of_throttling_is_counted_in_periods(node, samples, seconds):
    web = node.add_container("web", cores=0.5)
    for periods, throttled in samples:
        await node.run(0.1, lambda now, counts=(periods, throttled): web.work(0.5, *counts))
    assert node.scrape().value("cgpulse_cpu_longest_throttling_seconds", **WEB) == pytest.approx(seconds)


async def test_without_limits_there_is_nothing_to_measure_against(node):
    node.add_container("web")
    await node.run(1)
    assert node.scrape().value("cgpulse_cpu_longest_throttling_seconds", **WEB) is None
    assert node.scrape().value("cgpulse_memory_limit_peak_ratio", **WEB) is None


async def test_page_cache_at_the_limit_is_no_approach_to_it(node):
    web = node.add_container("web", memory_limit=100 * MIB)
    web.hold(20)
    await node.run(3)
    web.hold(100, of_which_inactive=80)
    for _ in range(40):  # Also while memory.stat has yet to show the cache.
        await node.run(0.1)
        assert node.scrape().value("cgpulse_memory_limit_peak_ratio", **WEB) == 0.2
    assert node.scrape().value("cgpulse_memory_peak_bytes", **WEB) == 100 * MIB


async def test_a_spike_between_two_reads_of_the_working_set_is_an_approach_to_the_limit(node):
    web = node.add_container("web", memory_limit=100 * MIB)
    await node.run(5, lambda now: web.hold(95 if now == 1.5 else 20, of_which_inactive=5))
    assert node.scrape().value("cgpulse_memory_limit_peak_ratio", **WEB) == 0.9


async def test_a_restarted_container_is_one_series_with_the_peak_of_both(node):
    first = node.add_container("web", "1", memory_limit=100 * MIB)
    first.hold(90)
    await node.run(2, lambda now: first.work(2))
    node.end(first, 0)
    second = node.add_container("web", "2", memory_limit=100 * MIB)
    await node.run(2, lambda now: second.work(0.5))
    scrape = node.scrape()
    assert scrape.value("cgpulse_cpu_peak_cores", **WEB) == 2
    assert scrape.value("cgpulse_memory_limit_peak_ratio", **WEB) == 0.9
    assert scrape.value("cgpulse_cpu_usage_seconds_total", **WEB) == pytest.approx(5)


async def test_a_container_that_lived_between_two_scrapes_rises_from_zero_for_each_scraper(node):
    await node.run(1)
    for scraper in "ab":
        node.scrape(scraper=scraper)
    job = node.add_container("web")
    await node.run(2, lambda now: job.work(1))
    node.end(job, 0)
    await node.run(40)
    seen = [node.scrape(scraper=scraper).value("cgpulse_cpu_usage_seconds_total", **WEB) for scraper in "aabb"]
    assert seen == pytest.approx([0, 2, 0, 2])


async def test_each_replica_of_prometheus_sees_the_first_kill_as_a_rise(node):
    await node.run(1)
    for address in "ab":
        node.scrape(scraper="prometheus", address=address)
    web = node.add_container("web")
    await node.run(1)
    node.kill(web)
    await node.run(2)
    seen = [node.scrape(scraper="prometheus", address=each).value("cgpulse_oom_kills_total", **WEB) for each in "abab"]
    assert seen == [0, 0, 1, 1]


@pytest.mark.parametrize("remembered", [2, 256])
async def test_no_total_falls_for_a_scraper_whose_address_keeps_changing(node, monkeypatch, remembered):
    monkeypatch.setattr("collector.serve.burst_families.MAX_SCRAPERS", remembered)
    dice, jobs, highest = random.Random(1), [], {}
    for number in range(60):
        if number % 5 == 1:
            jobs.append(node.add(f"/job{number}"))
        await node.run(0.2, lambda now: [job.work(1) for job in jobs])
        scrape = node.scrape(scraper="prometheus", address=dice.choice("abc"))
        for each in scrape.find("cgpulse_cpu_usage_seconds_total"):
            assert each.value >= highest.get(each.labels["id"], 0)
            highest[each.labels["id"]] = each.value
    assert highest["/job1"] > 10


async def test_no_total_falls_when_an_upgrade_of_the_scraper_is_rolled_back(node):
    await node.run(1)
    node.scrape(scraper="prometheus/2")
    web = node.add_container("web")
    await node.run(1)
    node.kill(web)
    await node.run(2)
    assert node.scrape(scraper="prometheus/3").value("cgpulse_oom_kills_total", **WEB) == 1
    node.sample(3600)
    assert node.scrape(scraper="prometheus/2").value("cgpulse_oom_kills_total", **WEB) == 1


async def test_cpu_from_before_the_agent_started_is_not_counted(node):
    web = node.add_container("web")
    web.work(1000)
    await node.run(1, lambda now: web.work(1))
    assert node.scrape().value("cgpulse_cpu_usage_seconds_total", **WEB) == pytest.approx(1)


async def test_what_is_kept_for_the_ended_is_bounded_in_number_and_time(node, monkeypatch):
    monkeypatch.setattr("collector.recorder.totals.MAX_ENDED_NAMES", 3)
    await node.run(1)
    jobs = [node.add(f"/job{number}") for number in range(10)]
    await node.run(1)
    node.kill(jobs[0])
    await node.run(2)
    for job in jobs:
        node.end(job)
    await node.run(35)
    assert len(node.scrape().find("cgpulse_oom_kills_total")) == 3
    assert node.kills() == {"/job0": 1}
    node.sample(700)
    assert node.scrape().find("cgpulse_oom_kills_total") == []


async def test_a_storm_of_other_cgroups_leaves_few_totals_and_pushes_out_no_pods(node, monkeypatch):
    monkeypatch.setattr("collector.recorder.totals.MAX_ENDED_PATHS", 2)
    await node.run(1)
    web = node.add_container("web")
    await node.run(1)
    node.end(web)
    jobs = [node.add(f"/job{number}") for number in range(10)]
    await node.run(2)
    for job in jobs:
        node.end(job)
    await node.run(35)
    kept = node.scrape().find("cgpulse_oom_kills_total")
    assert sorted(each.labels.get("pod", "") for each in kept) == ["", "", "web"]


async def test_a_tenant_sees_only_its_namespace(node):
    node.add_container("web")
    node.add_container("db", namespace="bank")
    node.add("/sshd.service")
    await node.run(1)
    samples = node.scrape("bursts,totals,agent", scope=frozenset({"shop"})).samples
    assert {each.labels.get("pod") for each in samples if each.name != "cgpulse_burst_resolution_seconds"} == {"web"}


async def test_slow_samples_give_no_bursts_and_say_so(tree, tmp_path):
    node = RecordedNode(tree, tmp_path / "events", interval=5)
    node.add_container("web")
    await node.run(11)
    assert [(each.name, each.value) for each in node.scrape("bursts").samples] == [
        ("cgpulse_burst_resolution_seconds", 0)
    ]
    node.close()
