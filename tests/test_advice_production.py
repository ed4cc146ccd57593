"""Advice and policy values on logs whose sizes follow the context, clusters or periods, and with cycles."""

import json

import numpy as np
import pandas as pd
import pytest

from advice_logs import compute_true_rewards, run_advise_command, simulate_auctions
from coalition_gym import AuctionLog, advise, advise_segments, estimate_policy_value, read_log
from coalition_gym.advice.late_prices import remove_late_prices
from coalition_gym.cli import main

SIZES = np.array([2, 5, 12, 40])
MONDAY = np.datetime64("2026-11-02T00:00:00")
MOBILE_REWARDS, DESKTOP_REWARDS = compute_true_rewards(1)[:40], 3 * compute_true_rewards(3)[:40]
REWARDS = (MOBILE_REWARDS + DESKTOP_REWARDS) / 2


def simulate_frame(sizes, competitors=3, scales=1.0, seed=0, **columns):
    """Return a log with these sizes, numbers of rivals and factors on all amounts, in this order."""
    rows, competitors = np.empty((4, len(sizes))), np.broadcast_to(competitors, len(sizes))
    for size, count in set(zip(sizes.tolist(), competitors.tolist(), strict=True)):
        mask = (sizes == size) & (competitors == count)
        rows[:, mask] = simulate_auctions(size, mask.sum(), [size, count, seed], count)
    return pd.DataFrame(
        {"size": sizes, "won": rows[1], "bid": rows[2] * scales, "price": rows[3] * scales, **columns}
    )


def simulate_device_frame(exploration=0.2, row_count=30_000):
    """Return a log in which the more valuable device gets size 40, and the other size 2."""
    rng = np.random.default_rng(0)
    is_desktop = rng.random(row_count) < 0.5
    greedy = np.where(is_desktop, 40, 2)
    sizes = np.where(rng.random(row_count) < exploration, rng.choice(SIZES, row_count), greedy)
    return simulate_frame(
        sizes,
        np.where(is_desktop, 3, 1),
        np.where(is_desktop, 3, 1),
        device=np.where(is_desktop, "desktop", "mobile"),
        propensity=exploration / 4 + (1 - exploration) * (sizes == greedy),
    )


def draw_sizes(row_count):
    return np.random.default_rng(0).choice(SIZES, row_count)


def make_times(row_count, days):
    return MONDAY + np.linspace(0, days * 86_400, row_count, False).astype("m8[s]")


def assert_close_to_truth(advice):
    assert REWARDS[advice.recommended_size - 1] > 0.97 * REWARDS.max()
    low, high = advice.expected_gain_interval
    assert low < REWARDS[advice.recommended_size - 1] - advice.played_reward < high


@pytest.fixture(scope="module")
def frame():
    return simulate_device_frame()


@pytest.mark.parametrize(
    ("dropped", "confounders", "propensity"),
    [([], ("device",), "propensity"), (["propensity"], ("device",), None), (["device"], (), "propensity")],
)
def test_confounding_is_removed_by_default(frame, dropped, confounders, propensity):
    advice = advise(frame.drop(columns=dropped), max_size=40)
    assert (advice.adjusted_for, advice.propensity_column) == (confounders, propensity)
    assert_close_to_truth(advice)
    assert "Adjusted for" in advice.notes[0]
    assert advice.ignored_columns == ()
    assert advice.played_counts.tolist() == frame.groupby("size").size().tolist()
    assert advice.played_reward == pytest.approx((frame.bid - frame.price).mean())


def test_consequences_of_the_outcome_or_the_size_are_not_confounders():
    rng, frame = np.random.default_rng(1), simulate_frame(draw_sizes(20_000))
    noise = rng.standard_normal(len(frame))
    extended = frame.assign(
        clicks=frame.won * (noise > 1),
        status_text=np.where(frame.won, "served", "outbid"),
        elapsed=20 + frame["size"] + noise,
        render_ms=50 + 30 * frame.won + 10 * noise,
        bids_sent=frame["size"],
        arm="arm " + frame["size"].astype(str),
        propensity=0.25,
    )
    expected = advise(frame, max_size=40).as_dict()
    assert advise(extended, max_size=40).as_dict() | {"ignored_columns": []} == expected


@pytest.fixture(scope="module")
def adaptive_frame():
    """Return a log whose policy follows `site`, and beats every single size."""
    rng = np.random.default_rng(0)
    is_crowded = rng.random(40_000) < 0.5
    sizes = np.where(rng.random(40_000) < 0.15, draw_sizes(40_000)[::-1], np.where(is_crowded, 40, 2))
    return simulate_frame(sizes, np.where(is_crowded, 12, 1), np.where(is_crowded, 3, 1), site=is_crowded)


def test_a_policy_that_beats_every_size_is_kept(adaptive_frame):
    advice = advise(adaptive_frame, max_size=40)
    assert advice.stay
    assert advice.gain_over_present < 0


def test_segments_keep_a_policy_that_follows_another_column(adaptive_frame):
    advice = advise_segments(adaptive_frame.assign(shard=np.arange(40_000) % 10), "shard", max_size=40)
    assert advice.shares_strength
    played_reward = np.mean([segment.played_reward for segment in advice.segments.values()])
    assert played_reward == pytest.approx((adaptive_frame.bid - adaptive_frame.price).mean())
    assert all(segment.stay and segment.gain_over_present < 0 for segment in advice.segments.values())


def test_without_overlap_the_plan_resolves_the_doubt():
    frame = simulate_device_frame(0, 20_000).drop(columns="propensity")
    advice = advise(frame, max_size=40)
    assert (advice.confident, advice.overlap < 0.6) == (False, True)
    assert "follows device" in advice.doubts[0]
    assert_close_to_truth(
        advice := advise(pd.concat([frame, simulate_device_frame(1)])[list(frame)], max_size=40)
    )
    assert advice.confident


def test_sizes_by_day_are_never_confident():
    frame = simulate_frame(np.repeat(SIZES, 8000), timestamp=make_times(32_000, 4))
    advice = advise(frame, max_size=40)
    assert "period by period" in advice.doubts[0]
    assert len(advice.plan.sizes) > 2


@pytest.mark.parametrize("id_format", ["{}", "user-{}"])
def test_intervals_allow_for_users(id_format):
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=20_000)
    frame = simulate_frame(draw_sizes(300)[users], 3, rng.lognormal(0, 0.7, 300)[users])
    advice = advise(frame.assign(visitor=[*map(id_format.format, users)]), max_size=40)
    assert (advice.cluster_column, advice.cluster_count, advice.adjusted_for) == ("visitor", 300, ())
    # The mean of 75 users' lognormal factors has a relative standard error of 9%.
    assert advice.played_errors / advice.played_rewards == pytest.approx(0.09, rel=0.3)


@pytest.mark.parametrize("days", [1.5, 7])
def test_a_cycle_is_no_change_and_plans_cover_it(days):
    times = make_times(20_000, days)
    hours = (times - MONDAY) / np.timedelta64(1, "h")
    competitors = np.rint(4 + 2 * np.sin(2 * np.pi * hours / 24) + 4 * (hours >= 120)).astype(int)
    advice = advise(simulate_frame(np.full(20_000, 5), competitors, timestamp=times), max_size=40)
    assert (advice.change, advice.auctions) == (None, 20_000)
    assert advice.plan.days % (7 if days == 7 else 1) == 0
    assert advice.plan.auctions == pytest.approx(advice.plan.days * 20_000 / days, rel=0.001)


@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S", None])
def test_a_cycle_is_found_in_a_spreadsheets_times(time_format):
    times = pd.Series(make_times(7000, 7))
    serial_dates = (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    column = times.dt.strftime(time_format) if time_format else serial_dates
    frame = simulate_frame(draw_sizes(7000), np.where(times.dt.day_of_week >= 5, 8, 3), timestamp=column)
    advice = advise(frame, max_size=40)
    assert (advice.change, advice.cycle_days) == (None, 7)


def test_a_change_is_found_beside_a_cycle():
    times = make_times(20_000, 7)
    hours = (times - MONDAY) / np.timedelta64(1, "h")
    competitors = np.rint(3 + np.sin(2 * np.pi * hours / 24) + 5 * (hours >= 60)).astype(int)
    advice = advise(simulate_frame(draw_sizes(20_000), competitors, timestamp=times), max_size=40)
    assert advice.change.auctions_before == pytest.approx(20_000 * 60 / 168, abs=200)


def test_late_prices_are_no_change():
    frame = simulate_frame(draw_sizes(20_000))
    expected = (frame.bid - frame.price).mean()
    frame.loc[18_000:, "price"] = 0.0
    advice = advise(frame, max_size=40)
    assert (advice.change, advice.confident) == (None, True)
    assert advice.played_reward == pytest.approx(expected, rel=0.02)


def test_late_prices_are_found_among_first_prices():
    size, won, bid, price = simulate_auctions(5, 4000)
    price[::3], price[3600:] = bid[::3], 0.0
    log = remove_late_prices(AuctionLog.from_arrays(size, won, bid, price))
    assert log.unpriced == pytest.approx(won[3600:].sum(), abs=2)


def test_a_propensity_is_refused_as_a_count_and_validated(frame):
    for name in ("propensity", "p"):
        with pytest.raises(ValueError, match="the counts are propensities"):
            read_log(frame.rename(columns={"propensity": name}), count_column=name)
    with pytest.raises(ValueError, match=r"propensity_column 'p' is not the probability.*row 1"):
        advise(frame.assign(p=1 / frame.propensity), propensity_column="p")


def test_a_saved_log_keeps_its_propensities(frame, tmp_path):
    read_log(frame).save(tmp_path / "log.csv")
    assert read_log(tmp_path / "log.csv").propensity == pytest.approx(frame.propensity.to_numpy())


def test_policy_values_match_the_exact_rewards(frame):
    log = read_log(frame)
    by_device = estimate_policy_value(log, lambda rows: np.where(rows["device"] == "mobile", 2, 12))
    cases = [
        (by_device, (MOBILE_REWARDS[1] + DESKTOP_REWARDS[11]) / 2),
        (estimate_policy_value(log, 40), REWARDS[39]),
        (estimate_policy_value(log, 8), REWARDS[7]),
    ]
    for estimate, expected in cases:
        assert estimate.interval[0] < expected < estimate.interval[1]
        assert estimate.value == pytest.approx(expected, rel=0.05)
    # Half of the traffic has size 2 with probability 0.85, and half has size 12 with probability 0.05.
    assert by_device.effective_sample_size == pytest.approx(30_000 / (0.5 / 0.85 + 0.5 / 0.05), rel=0.1)
    own = estimate_policy_value(log, log.size)
    assert own.value == pytest.approx(own.played_reward, rel=0.01)


def test_a_policy_table_by_one_numeric_column_is_adjusted_for_its_numbers(tmp_path, capsys):
    rng = np.random.default_rng(0)
    scores = rng.random(20_000).round(6)
    sizes = np.where(rng.random(20_000) < 0.3, rng.choice(SIZES, 20_000), np.where(scores > 0.45, 40, 2))
    simulate_frame(sizes, 3, np.exp(2 * scores), score=scores).to_csv(
        path := tmp_path / "log.csv", index=False
    )
    (tmp_path / "policy.csv").write_text('score,size\n"(-inf, 0.5]",5\n"(0.5, inf]",12\n')
    main(["policy-value", str(path), "--policy", str(tmp_path / "policy.csv"), "--json"])
    estimate = json.loads(capsys.readouterr().out)
    expected = estimate_policy_value(path, np.where(scores > 0.5, 12, 5))
    assert estimate["adjusted_for"] == ["score"]
    assert estimate["value"] == pytest.approx(expected.value, rel=0.005)


def test_a_policy_is_in_the_order_of_the_rows_not_of_their_times(frame):
    log = read_log(frame.assign(timestamp=make_times(len(frame), 1)[::-1]))
    estimate = estimate_policy_value(log, log.size)
    assert estimate.effective_sample_size == pytest.approx(len(frame))


@pytest.mark.parametrize("sizes", [0, 2.5, [1, 2], "3"])
def test_invalid_policies_are_refused(sizes):
    with pytest.raises(ValueError, match="sizes must"):
        estimate_policy_value(AuctionLog.from_arrays(*simulate_auctions(4, 100)), sizes)


def test_identical_segments_gain_nothing():
    log = AuctionLog.from_arrays(
        *simulate_auctions(SIZES, 20_000, competitors=3), segment=np.arange(20_000) % 400
    )
    advice, rewards = advise_segments(log, max_size=40), compute_true_rewards(3)
    assert advice.shares_strength
    assert advice.segment_gain_interval[0] <= 0 <= advice.segment_gain_interval[1]
    assert rewards[np.array(advice.policy["size"]) - 1].mean() > 0.98 * rewards.max()
    assert not advise_segments(log.take(slice(None, None, 80)), max_size=40).shares_strength


def test_a_policy_by_several_columns_is_saved_and_evaluated(frame, tmp_path, capsys):
    frame.assign(score=np.random.default_rng(1).random(len(frame))).to_csv(
        path := tmp_path / "log.csv", index=False
    )
    run_advise_command(path, "--by", "device", "--by", "score", "--max-size", "40", "--out", tmp_path)
    policy = pd.read_csv(tmp_path / "policy.csv")
    assert (list(policy)[:3], len(policy)) == (["device", "score", "size"], 20)
    rewards = np.where(
        policy.device == "mobile", MOBILE_REWARDS[policy["size"] - 1], DESKTOP_REWARDS[policy["size"] - 1]
    )
    assert rewards.mean() > 0.98 * (MOBILE_REWARDS.max() + DESKTOP_REWARDS.max()) / 2
    capsys.readouterr()
    main(["policy-value", str(path), "--policy", str(tmp_path / "policy.csv"), "--json"])
    low, high = json.loads(capsys.readouterr().out)["interval"]
    assert low < rewards.mean() < high
    main(["policy-value", str(path), "--size", "5"])
    assert "Adjusted for device" in capsys.readouterr().out


def test_the_level_of_a_clustered_log_is_the_mean_level_of_its_clusters():
    users = np.arange(20_000) % 400
    scales = np.random.default_rng(0).lognormal(0, 1, 400)[users]
    advice = advise(simulate_frame(SIZES[users % 4], 3, scales, user_id=users), max_size=40)
    assert np.mean(advice.played_rewards / advice.rewards[SIZES - 1]) == pytest.approx(1, rel=1e-3)


def test_a_propensity_that_varies_within_sizes_is_used_without_evidence_of_confounding():
    rng, greedy = np.random.default_rng(0), np.tile([2, 40], 5000)
    sizes = np.where(rng.random(10_000) < 0.2, rng.choice(SIZES, 10_000), greedy)
    advice = advise(simulate_frame(sizes, propensity=0.05 + 0.8 * (sizes == greedy)), max_size=40)
    assert advice.propensity_column == "propensity"


@pytest.mark.parametrize(
    "daily_sizes",
    [[40, 2, 12, 40, 2, 40, 5, 40, 40, 2, 12, 40, 40, 2], np.random.default_rng(0).choice([2, 5, 40], 14)],
)
def test_a_cycle_is_no_change_where_each_day_has_its_own_size(daily_sizes):
    times = make_times(42_000, 14)
    hours = (times - MONDAY) / np.timedelta64(1, "h")
    sizes = np.array(daily_sizes)[(hours // 24).astype(int)]
    competitors = np.rint(3 + 2 * np.sin(2 * np.pi * hours / 24)).astype(int)
    assert advise(simulate_frame(sizes, competitors, timestamp=times), max_size=40).change is None


def test_an_input_of_the_policy_is_adjusted_for_although_its_effect_is_not_significant():
    is_weekend = np.arange(28_000) // 2000 % 7 >= 5
    scales = np.where(is_weekend, 0.93, 1)
    reward, covered_count = compute_true_rewards(3)[11] * scales.mean(), 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        sizes = np.where(rng.random(28_000) < 0.05, rng.choice(SIZES, 28_000), np.where(is_weekend, 12, 5))
        frame = simulate_frame(sizes, 3, scales, seed, timestamp=make_times(28_000, 14))
        advice = advise(frame, max_size=40)
        assert advice.adjusted_for in [("the day of the week",), ("the time",)]
        covered_count += advice.lower[11] < reward < advice.upper[11]
    assert covered_count >= 4
