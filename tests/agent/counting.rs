//! Several nodes' drains count one workload's pods.

use crate::support::*;
use crate::traffic::{local, node_port};

#[tokio::test]
async fn an_app_that_has_grown_since_one_pod_was_detached_keeps_all_of_its_pods() {
    let (world, first) = one_node().await;
    world.deploy([local(App::deployment("web", 1)).max_surge(8).starts_in(seconds(2))]).await;
    world.add(Balancer::application("web", 600).with(&first.id, node_port(&world, "web").await));
    let second = world.machine("second").await;
    let _agents = world.agents(&[first.clone(), second.clone()], &[]).await;
    world.request_drain(&first).await;
    released(&world, "web").await;
    world.scale("web", 8).await;
    let serving = || world.pods("web").iter().filter(|pod| pod.is_serving()).count();
    until("it has grown", async || serving() == 9).await;

    world.machine("spare").await;
    world.forget_extremes("web");
    world.request_drain(&second).await;
    world.drained(&second).await;
    assert!(world.extremes("web").fewest_ready >= 8, "{:?}", world.extremes("web"));
}

#[tokio::test]
async fn a_node_that_holds_the_replacement_of_an_only_endpoint_stays_in_the_load_balancer() {
    let (world, first) = one_node().await;
    world.deploy([local(App::deployment("web", 1)).stops_in(seconds(2))]).await;
    let (second, port) = (world.machine("second").await, node_port(&world, "web").await);
    world.add(Balancer::application("web", 6).with(&first.id, port).with(&second.id, port));
    let _agents = world.agents(&[first.clone(), second.clone()], &[]).await;
    world.scale_in(&first);
    until("the first has left", async || world.balancer("web").deregistered(&first.id).is_some()).await;
    world.scale_in(&second);
    world.completed(&first).await;
    assert!(world.balancer("web").is_registered(&second.id, port));

    let third = world.launch("third");
    world.add(world.balancer("web").with(&third.id, port));
    world.join(&third).await;
    world.completed(&second).await;
    assert!(world.balancer("web").deregistered(&second.id) > world.pods_on(&third, "web")[0].first_ready);
}

#[tokio::test]
async fn the_earlier_deadline_gets_the_one_replacement() {
    let (world, unhurried, reclaimed) = two_nodes().await;
    // Several, since one could win its race by chance.
    let apps = Vec::from_iter(
        (0..8).map(|index| App::deployment(&format!("app-{index}"), 2).apart_by("kubernetes.io/hostname")),
    );
    world.deploy(apps.clone()).await;
    let _agents = world.agents(&[unhurried.clone(), reclaimed.clone()], &[]).await;
    let is_detached = |machine: &Machine| world.pods_on(machine, "").iter().all(|pod| pod.released.is_some());
    world.request_drain(&unhurried).await;
    until("the first node's pods are detached", async || is_detached(&unhurried)).await;
    world.aws.account().interrupt(&reclaimed.id, 120);
    until("the second's are", async || is_detached(&reclaimed)).await;

    world.machine("room-for-one").await;
    world.emptied(&reclaimed, "").await;
    assert!(world.pods_on(&unhurried, "").iter().all(|pod| pod.is_serving()));
    assert!(apps.iter().all(|app| world.extremes(&app.name).fewest_ready == 2));
}

#[tokio::test]
async fn a_dead_agents_detached_pod_does_not_keep_its_place_under_max_surge() {
    let (world, dead, alive) = two_nodes().await;
    world.deploy([App::deployment("web", 2).apart_by("kubernetes.io/hostname")]).await;
    let mut agents = world.agents(&[dead.clone(), alive.clone()], &[]).await;
    world.request_drain(&dead).await;
    released(&world, "web").await;
    agents[0].stop("KILL").await;
    world.machines(2).await;
    world.request_drain(&alive).await;
    world.drained(&alive).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
}

#[tokio::test]
async fn advice_for_a_whole_pool_drains_only_some_of_it() {
    let world = world().await;
    let machines = world.machines(4).await;
    let agents = world.agents(&machines, &["--on-rebalance=drain", "--max-rebalancing=2"]).await;
    machines.iter().for_each(|machine| advise(&world, machine));
    for agent in &agents {
        agent.says("rebalance notice").await;
    }
    let asks =
        |machine: &Machine| world.plane.requests_of(&machine.node).iter().filter(|it| *it == "list nodes").count();
    let (mut cordoned, before) = (0, Vec::from_iter(machines.iter().map(asks)));
    for (machine, before) in machines.iter().zip(before) {
        until("it drains, or has asked twice more", async || {
            world.is_cordoned(machine).await || asks(machine) >= before + 2
        })
        .await;
        cordoned += usize::from(world.is_cordoned(machine).await);
    }
    assert_eq!(cordoned, 2);
    for machine in &machines {
        world.waits_for(machine, if world.is_cordoned(machine).await { "Drained" } else { "--max-rebalancing" }).await;
    }
}

#[tokio::test]
async fn advice_does_not_stop_an_only_pod_until_another_node_could_take_it() {
    let (world, node) = one_node().await;
    world.deploy([App::stateful_set("only", 1)]).await;
    advise(&world, &node);
    let _agent = world.agent(&node, &["--on-rebalance=drain"]).await;
    world.waits_for(&node, "no other node could take it").await;
    assert!(world.pods("only")[0].is_serving());
    world.machine("new").await;
    world.drained(&node).await;
}

fn advise(world: &World, machine: &Machine) {
    crate::returning::in_imds(world, machine, "events/recommendations/rebalance", json!({"noticeTime": timestamp(0)}));
}
