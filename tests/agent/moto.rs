//! A drain's AWS calls against moto: the queue, the listings and deregistration.

use sandbox::moto::Moto;

use crate::support::*;

#[tokio::test]
async fn a_spot_warning_from_motos_queue_takes_the_node_out_of_motos_balancers() {
    early().await;
    let moto = Moto::start(include_str!("moto_drain.py")).await;
    let account = async |step: &str| moto.step(&[step]).await;
    let made = account("create").await;
    let text = |name: &str| made[name].as_str().unwrap().to_owned();

    let world = world().await;
    let node = Machine { node: format!("{}-a", world.name), id: text("instance") };
    world.aws.account().add_instance(&node.id, &node.node, None);
    world
        .aws
        .account()
        .instance(&node.id)
        .metadata
        .insert("network/interfaces/macs/0a:00:00:00:00:01/vpc-id".into(), text("vpc"));
    world.join(&node).await;
    world.deploy([App::pod("work")]).await;
    let mut command = world.command(Some(&node)).await;
    command.args(["run", "--queue-url", &text("queue")]).env("AWS_ENDPOINT_URL", &moto.url);
    let agent = Agent::spawn(command, &node.node).ready().await;
    agent.says("start-up is over").await;
    assert_eq!(account("show").await, json!({"targets": 2, "classic": 2, "messages": 0}));

    account("interrupt").await;
    world.drained(&node).await;
    world.emptied(&node, "work").await;
    assert_eq!(account("show").await, json!({"targets": 1, "classic": 1, "messages": 0}));
}
