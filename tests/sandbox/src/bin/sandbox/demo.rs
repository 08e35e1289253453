//! One busy node scaled in under lastcall, and then the same node under `kubectl drain`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use sandbox::aws::{Balancer, BalancerKind};
use sandbox::{App, ControlPlane, Machine, World, millis, seconds};
use serde_json::{Value, json};

const BASELINE_PATIENCE: &str = "15s";

fn apps() -> Vec<App> {
    let apps = [
        App::deployment("checkout", 1).budget(json!({"minAvailable": 1})),
        App::deployment("search", 1),
        App::deployment("storefront", 3).budget(json!({"maxUnavailable": 0})),
        App::deployment("ingress", 1).service(json!({"type": "NodePort", "externalTrafficPolicy": "Local"})),
        App::stateful_set("cache", 4),
    ];
    apps.into_iter().map(|app| app.starts_in(seconds(2)).stops_in(seconds(1))).collect()
}

async fn busy_node(world: &World) -> Machine {
    let node = world.machine("old").await;
    world.deploy(apps()).await;
    let spare = world.machine("new").await;
    let service = world.get("/api/v1/namespaces/{ns}/services/ingress").await;
    let port = service["spec"]["ports"][0]["nodePort"].as_u64().unwrap().try_into().unwrap();
    world.aws.account().add_balancer(Balancer::application("public", 8).with(&node.id, port).with(&spare.id, port));
    world
        .aws
        .account()
        .add_balancer(Balancer::new("legacy", BalancerKind::Classic, 3).with(&node.id, 80).with(&spare.id, 80));
    node
}

pub async fn run(binary: &Path, picture: Option<&Path>) {
    println!("Starting a real Kubernetes control plane. Kubelets and AWS are simulated.");
    let plane = ControlPlane::start();
    let (world, baseline) = (World::new(plane.clone(), binary).await, World::new(plane, binary).await);
    let (node, baseline_node) = tokio::join!(busy_node(&world), busy_node(&baseline));
    let agent = world.agent(&node, &[]).await;

    println!("\nAuto Scaling scales in a node with 10 pods of 5 apps, behind 2 load balancers.\n");
    let (began, mut shown, mut ready) = (Instant::now(), agent.log().len(), BTreeSet::new());
    world.aws.account().scale_in(&node.id);
    while agent.log()[..shown].iter().all(|line| line["reason"] != "HookCompleted") {
        assert!(began.elapsed() < seconds(120), "the drain did not end");
        tokio::time::sleep(millis(20)).await;
        let log = agent.log();
        let replacements = world.pods("").into_iter().filter(|pod| pod.ready && pod.node.as_ref() != Some(&node.node));
        let mut lines: Vec<(&str, String)> = replacements
            .filter(|pod| ready.insert(pod.name.clone()))
            .map(|pod| ("cluster", format!("{} is ready on the new node", pod.name)))
            .collect();
        lines.extend(log[shown..].iter().filter_map(describe).map(|text| ("lastcall", text)));
        lines.iter().for_each(|(who, what)| println!("{:5.1}s  {who:8}  {what}", began.elapsed().as_secs_f64()));
        shown = log.len();
    }
    let took = world.completed(&node).await - began;
    if let Some(file) = picture {
        std::fs::write(file, crate::timeline::draw(&world, &node, began, took)).unwrap();
    }

    println!("\nNow the same node under plain eviction: kubectl drain --timeout={BASELINE_PATIENCE}");
    let drained = baseline.kubectl(&["drain", &baseline_node.node, "--timeout", BASELINE_PATIENCE]).await.code == 0;
    println!("\n{:12}{:10}{:26}plain eviction", "app", "replicas", "lastcall");
    for app in apps() {
        println!(
            "{:12}{:<10}{:26}{}",
            app.name,
            app.replicas,
            outcome(&world, &node, &app),
            outcome(&baseline, &baseline_node, &app)
        );
    }
    println!("\nlastcall completed the hook {:.1}s after the scale-in.", took.as_secs_f64());
    println!("kubectl drain {}.", if drained { "finished" } else { "gave up on the pods that their budgets pin" });
}

fn describe(line: &Value) -> Option<String> {
    let text = |field: &str| line[field].as_str();
    let (message, pod) = (text("message")?, text("pod").and_then(|pod| pod.split('/').nth(1)));
    match (text("reason"), pod, text("group")) {
        _ if line["level"] == "DEBUG" || message.starts_with("start-up") => None,
        (Some("Evacuating"), Some(pod), _) => Some(format!("{pod} keeps serving while it is replaced")),
        (_, Some(pod), _) => Some(message.replace("a pod", pod)),
        (_, _, Some(group)) => Some(format!("{message} from {group}")),
        _ => Some(message.replace("): ", "):\n                    ")),
    }
}

fn outcome(world: &World, node: &Machine, app: &App) -> String {
    match (
        world.pods_on(node, &app.name).iter().filter(|pod| pod.is_running()).count(),
        world.extremes(&app.name).fewest_ready,
    ) {
        (0, 0) => "moved, DOWN meanwhile".to_owned(),
        (0, fewest) => format!("moved, at least {fewest} ready"),
        (stuck, _) => format!("{stuck} STUCK on the node"),
    }
}
