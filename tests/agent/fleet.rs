//! A fleet on a virtual clock: each agent's real planner and state machines, with models of Kubernetes, AWS and Consul.

mod account;
mod agent;
mod api_server;
mod world;

use std::collections::BTreeSet;

use lastcall::fleet::load_balancers::protocol::Publication;

use crate::simulation::yield_to_scenarios;
use account::Account;
use world::{Mishap, World};

const MIB: usize = 1 << 20;

/// `leaving` nodes with agents, in a cluster of `nodes` that are all in the account's first three groups.
fn fleet(seed: u64, leaving: usize, nodes: usize, groups: usize, delay: u64) -> World {
    yield_to_scenarios();
    let mut world = World::new(seed, leaving, Account::new(groups, 3, nodes, delay));
    world.discover_first();
    world
}

#[test]
fn fifty_nodes_leave_for_the_price_of_a_few() {
    for seed in 0..6 {
        let mut world = fleet(seed, 50, 50, 3, 20_000);
        (0..50).for_each(|node| world.scale_in(node, 500));
        world.run(25_000);
        assert!(world.slowest_out(0..50) <= 4000, "seed {seed}: {}", world.slowest_out(0..50));
        assert_eq!(world.account.completed.len(), 50, "seed {seed}");
        assert!(world.account.calls <= 40 && world.account.throttled == 0, "seed {seed}: {}", world.account.calls);
    }
}

#[test]
fn a_quarter_of_five_thousand_nodes_leave_within_one_spot_notice() {
    let mut world = fleet(1, 1250, 5000, 200, 20_000);
    (0..1250).for_each(|node| world.spot(node, 500));
    world.run(120_000);
    let (slowest, api) = (world.slowest_out(0..1250), &world.api);
    let (calls, largest, traffic) = (world.account.calls, api.largest_publication, api.traffic / MIB);
    println!(
        "all deregistered in {slowest} ms; {calls} calls; largest publication {largest} bytes; {traffic} MiB of publications"
    );
    assert!(slowest <= 30_000 && world.account.throttled <= 10, "{} throttled", world.account.throttled);
    assert_eq!(world.drained(), 1250);
    assert!(largest < MIB / 4 && traffic < 2500);
    let reads = &world.account.auto_scaling_reads;
    assert!(reads.values().all(|count| *count <= 250), "{reads:?}");
}

#[test]
#[ignore = "takes minutes"]
fn the_largest_cluster_leaves_within_one_spot_notice() {
    let mut world = fleet(1, 5000, 5000, 200, 20_000);
    (0..5000).for_each(|node| world.spot(node, 500));
    world.run(119_000);
    println!(
        "all deregistered in {} ms; largest publication {} bytes",
        world.slowest_out(0..5000),
        world.api.largest_publication
    );
    assert!(world.slowest_out(0..5000) <= 100_000 && world.api.largest_publication < MIB);
}

#[test]
fn replies_that_do_not_fit_in_the_config_map_follow_as_others_are_collected() {
    yield_to_scenarios();
    let crowd = |groups: usize, duration: u64| {
        let mut account = Account::new(groups, 15, 400, 1000);
        account.give_each_node_its_own_port();
        let mut world = World::new(1, 400, account);
        world.discover_first();
        (0..400).for_each(|node| world.scale_in(node, 500));
        world.run(duration);
        world
    };
    let World { account, api, .. } = crowd(15, 60_000);
    assert_eq!(account.completed.len(), 400);
    assert!(api.largest_publication > 490_000, "the replies took only {} bytes", api.largest_publication);

    // At the quota of target groups only the start is run, since reading them all takes the fleet minutes.
    let largest = crowd(3000, 20_000).api.largest_publication;
    assert!((MIB / 2..MIB).contains(&largest), "{largest}");
}

#[test]
fn a_node_alone_writes_no_request_and_waits_for_nobody() {
    let mut world = fleet(1, 1, 10, 3, 20_000);
    world.scale_in(0, 1);
    world.run(21_000);
    assert!(world.slowest_out(0..1) < 700, "{}", world.slowest_out(0..1));
    assert_eq!((world.account.completed.len(), world.api.posts), (1, 0));
}

#[test]
fn a_stream_of_newcomers_does_not_starve_the_first() {
    let mut world = fleet(1, 60, 60, 100, 5000);
    for node in 0..60 {
        world.scale_in(node, 1);
        world.run(1000);
    }
    assert!(world.account.completed.contains_key(&0));
    world.run(120_000);
    assert_eq!(world.account.completed.len(), 60);
}

#[test]
fn a_leader_that_has_finished_hands_over_the_searches_that_have_not() {
    for seed in 0..2 {
        let mut world = fleet(seed, 20, 20, 200, 1000);
        world.scale_in(0, 1);
        world.run(15_000);
        (1..20).for_each(|node| world.scale_in(node, 500));
        world.run(45_000);
        assert_eq!(world.account.completed.len(), 20, "seed {seed}: {} calls", world.account.calls);
    }
}

#[test]
fn an_invalid_target_does_not_keep_the_rest_of_its_batch_in() {
    let mut world = fleet(1, 50, 50, 3, 5000);
    world.account.invalid = BTreeSet::from([7, 31]);
    (0..50).for_each(|node| world.scale_in(node, 500));
    world.run(30_000);
    assert!(world.slowest_out((0..50).filter(|node| ![7, 31].contains(node))) <= 20_000);
}

#[test]
fn whatever_becomes_of_the_leader_a_healthy_node_is_out_in_fifteen_seconds() {
    let mishaps =
        [Mishap::Dies, Mishap::Hangs(60_000), Mishap::Denied, Mishap::AwsHangs, Mishap::CutOff, Mishap::CannotPublish];
    for (mishap, seed) in mishaps.into_iter().flat_map(|mishap| (0..30).step_by(3).map(move |seed| (mishap, seed))) {
        let mut world = fleet(seed, 8, 20, 10, 5000);
        world.skew_clocks();
        world.scale_in(0, 1);
        world.run(600);
        assert_eq!(world.leader(), Some(0));
        (1..8).for_each(|node| world.scale_in(node, 2000));
        world.run(seed * 100);
        world.befall(0, mishap);
        world.run(60_000);
        assert!(world.slowest_out(1..8) <= 15_000, "{mishap:?}, seed {seed}: {}", world.slowest_out(1..8));
        assert!((1..8).all(|node| world.account.completed.contains_key(&node)), "{mishap:?}, seed {seed}");
    }
}

#[test]
fn a_node_that_has_withdrawn_is_not_deregistered_by_a_leader_that_wakes() {
    for seed in 0..150 {
        let mut world = fleet(seed, 2, 5, 3, 60_000);
        world.request(0, true);
        world.run(1000);
        world.request(1, true);
        while !world.api.has_deregistration_request(1) {
            world.run(10);
        }
        world.run(seed % 15 * 40);
        world.befall(0, Mishap::Hangs(seed / 15 * 2500 + 500));
        world.request(1, false);
        world.run(60_000);
        assert!(world.account.is_registered(1) && !world.api.nodes[1].cordoned, "seed {seed}");
        assert!(!world.api.nodes[1].has_load_balancer_request, "seed {seed}");
    }
}

#[test]
fn reads_of_many_nodes_share_one_budget() {
    let mut world = fleet(1, 100, 100, 3, 60_000);
    // Targets that are already draining are polled, as the targets of pods are.
    (0..100).for_each(|node| world.account.deregister_by_auto_scaling(node, world.now));
    (0..100).for_each(|node| world.scale_in(node, 500));
    world.run(66_000);
    assert_eq!((world.account.completed.len(), world.account.throttled), (100, 0));
    assert!(world.account.auto_scaling_reads.values().all(|count| *count <= 100));
}

#[test]
fn an_agent_that_cannot_reach_kubernetes_leaves_the_queue_to_the_others() {
    for (seed, mishap) in (0..20).zip([Mishap::CutOff, Mishap::CannotAnnotate].into_iter().cycle()) {
        let mut world = fleet(seed, 3, 3, 3, 1000);
        world.start_relay(0);
        world.befall(0, mishap);
        world.send_hook(2);
        world.run(1000);
        assert_eq!(world.account.queue[0].receives, 1);
        world.start_relay(1);
        world.run(25_000);
        assert!(world.account.completed.contains_key(&2) && world.account.queue.is_empty(), "{mishap:?}, seed {seed}");
        assert!(mishap != Mishap::CutOff || !world.is_receiving(0));
        world.mend(0);
        world.run(70_000);
        assert!(world.is_receiving(0));
    }
}

#[test]
fn a_message_that_no_agent_can_pass_on_is_not_passed_round() {
    let mut world = fleet(1, 8, 8, 3, 1000);
    for node in 0..7 {
        world.start_relay(node);
        world.befall(node, Mishap::CannotAnnotate);
    }
    world.send_hook(7);
    world.run(300_000);
    assert_eq!(world.account.queue[0].receives, 3);
    (0..7).for_each(|node| world.mend(node));
    world.run(10_000);
    assert!(world.account.completed.contains_key(&7));
}

#[test]
fn bad_leaders_one_after_another_do_not_hold_up_a_healthy_node() {
    for (seed, mishap) in (0..20).zip([Mishap::AwsHangs, Mishap::Denied].into_iter().cycle()) {
        let mut world = fleet(seed, 20, 20, 3, 1000);
        for node in 1..20 {
            world.befall(node, mishap);
            world.scale_in(node, 100);
        }
        world.run(300);
        world.scale_in(0, 1);
        world.run(20_000);
        assert!(world.slowest_out(0..1) <= 15_000, "{mishap:?}, seed {seed}: {}", world.slowest_out(0..1));
    }
}

#[test]
fn a_node_without_rights_that_has_gone_on_alone_asks_the_leader_again() {
    for seed in 0..20 {
        let mut world = fleet(seed, 12, 12, 3, 10_000);
        world.befall(0, Mishap::Denied);
        world.scale_in(1, 1);
        world.run(1000);
        world.scale_in(0, 1);
        world.api.flaky_percent = 40;
        for node in 2..12 {
            world.run(6000);
            world.api.flaky_percent = 0;
            world.scale_in(node, 1);
        }
        assert!(world.account.completed.contains_key(&0), "seed {seed}");
    }
}

#[test]
fn a_name_that_cannot_be_swept_is_forgotten_in_time_though_the_sweepers_change() {
    let mut world = fleet(1, 4, 4, 3, 1000);
    for node in 0..3 {
        world.start_sweep(node);
        world.befall(node, Mishap::Denied);
    }
    world.run(20_000);
    world.delete_node(3);
    world.run(25 * 60_000);
    assert_eq!(serde_json::json!(world.api.consul_nodes)["nodes"], serde_json::json!(["0", "1", "2"]));
}

#[test]
fn a_fast_clock_does_not_cut_short_the_wait_for_a_node_to_join() {
    let mut world = fleet(1, 1, 2, 3, 1000);
    world.agents[0].skew = 3_600_000;
    world.start_relay(0);
    world.send_hook(1);
    world.run(44_000);
    assert!(world.account.drained_without_node.is_empty());
    world.run(6000);
    assert_eq!(world.account.drained_without_node, [1]);
}

#[test]
fn dead_nodes_are_swept_out_of_consul_whatever_becomes_of_the_sweeper() {
    let mishaps = [Mishap::Dies, Mishap::Hangs(600_000), Mishap::Denied, Mishap::CutOff];
    for (mishap, seed) in mishaps.into_iter().flat_map(|mishap| (0..10).map(move |seed| (mishap, seed))) {
        let mut world = fleet(seed, 6, 6, 3, 1000);
        world.skew_clocks();
        (0..4).for_each(|node| world.start_sweep(node));
        world.run(20_000);
        world.befall(world.sweeper().unwrap(), mishap);
        world.delete_node(5);
        world.run(180_000);
        assert_eq!(
            world.consul,
            BTreeSet::from(["0", "1", "2", "3", "4", "another-clusters"].map(String::from)),
            "{mishap:?}, seed {seed}"
        );
    }
}

/// `FLEET_WORLDS` sets how many.
#[test]
fn in_random_worlds_every_healthy_node_leaves_and_none_is_harmed() {
    let worlds = std::env::var("FLEET_WORLDS").map_or(25, |count| count.parse().unwrap());
    for seed in 0..worlds {
        let mut random = fastrand::Rng::with_seed(seed);
        let agents = random.usize(2..16);
        let mut world = fleet(seed, agents, agents + 5, random.usize(3..40), random.u64(0..30) * 1000);
        world.skew_clocks();
        world.api.flaky_percent = random.u32(0..2) * random.u32(0..15);
        (0..agents).for_each(|node| world.start_relay(node));
        let (mut leaving, mut hurt) = (BTreeSet::new(), BTreeSet::new());
        for node in 0..agents {
            match random.u32(0..5) {
                0 => {}
                1 => world.request_for(node, random.u64(0..10_000)),
                2 => leaving.insert(node).then(|| world.send_hook(node)).unwrap(),
                _ => leaving.insert(node).then(|| world.scale_in(node, 3000)).unwrap(),
            }
            world.run(random.u64(0..3) * random.u64(0..1500));
            if let Some(leader) = world.leader().filter(|_| hurt.len() + 1 < agents && random.u32(0..4) == 0) {
                let mishaps = [
                    Mishap::Dies,
                    Mishap::Restarts,
                    Mishap::Hangs(random.u64(500..40_000)),
                    Mishap::Denied,
                    Mishap::AwsHangs,
                    Mishap::CutOff,
                ];
                let mishap = random.choice(mishaps).unwrap();
                hurt.extend((!matches!(mishap, Mishap::Restarts | Mishap::Hangs(_))).then_some(leader));
                world.befall(leader, mishap);
            }
        }
        world.run(240_000);
        for node in (0..agents).filter(|node| !hurt.contains(node)) {
            match leaving.contains(&node) {
                true => assert!(world.account.completed.contains_key(&node), "seed {seed}: node {node} is still held"),
                false => assert!(world.account.is_registered(node), "seed {seed}: node {node} is out"),
            }
        }
    }
}

#[test]
fn a_publication_that_cannot_be_read_is_like_none() {
    for text in ["", "[]", r#"{"replies": [["sung", [1]]]}"#] {
        assert_eq!(Publication::read(&[("load-balancers".to_owned(), text.to_owned())].into()), Publication::default());
    }
}
