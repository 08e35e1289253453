//! The AWS calls against moto, an emulator that is independent of our simulator.
//!
//! moto has no IMDS, runs no hooks and does not drain, so this covers the queue, the listings and deregistration.

use std::process::Stdio;

use tokio::process::Command;

use crate::support::*;

const SET_UP: &str = include_str!("moto_account.py");

#[tokio::test]
async fn a_spot_warning_from_motos_queue_takes_the_node_out_of_motos_balancers() {
    heavy().await;
    let (server, port) = (sandbox::tools::moto(), sandbox::free_port().to_string());
    let url = format!("http://127.0.0.1:{port}");
    let mut moto = Command::new(&server);
    let _moto = moto
        .env_clear()
        .args(["-H", "127.0.0.1", "-p", &port])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until("moto listens", async || std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()).await;
    let account = async |step: &str| {
        Run::of(Command::new(server.with_file_name("python")).env_clear().args(["-c", SET_UP, &url, step])).await.json()
    };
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
    command.args(["run", "--queue-url", &text("queue")]).env("AWS_ENDPOINT_URL", &url);
    let agent = Agent::spawn(command, &node.node).ready().await;
    agent.says("start-up is over").await;
    assert_eq!(account("show").await, json!({"targets": 2, "classic": 2, "messages": 0}));

    account("interrupt").await;
    world.drained(&node).await;
    world.emptied(&node, "work").await;
    assert_eq!(account("show").await, json!({"targets": 1, "classic": 1, "messages": 0}));
}
