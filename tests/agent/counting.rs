//! Several nodes' drains count one workload's pods.

use crate::support::*;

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
async fn advice_for_a_whole_pool_drains_only_some_of_it() {
    let world = world().await;
    let machines = world.machines(4).await;
    let agents = world.agents(&machines, &["--on-rebalance=drain", "--max-rebalancing=2"]).await;
    machines.iter().for_each(|machine| advise(&world, machine));
    let is_cordoned = || futures::future::join_all(machines.iter().map(|machine| world.is_cordoned(machine)));
    until("two drain", async || is_cordoned().await.into_iter().filter(|is| *is).count() >= 2).await;
    for agent in &agents {
        agent.says("start-up is over").await;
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

fn advise(world: &World, machine: &Machine) {
    crate::returning::in_imds(world, machine, "events/recommendations/rebalance", json!({"noticeTime": timestamp(0)}));
}
