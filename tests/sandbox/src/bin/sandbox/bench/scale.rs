//! Fleets, large accounts, the commands, and rest.

use std::time::Instant;

use futures::{StreamExt, stream};
use sandbox::aws::{Balancer, VPC};
use sandbox::fleet::{self, Shape};
use sandbox::moto::Moto;
use sandbox::{App, Machine, Run, eventually, seconds, tools, until};
use serde_json::{Value, json};

use super::{Bench, Figures};

const REQUEST: &str = "lastcall/load-balancer-request";
pub const SURVEYED: Shape = Shape { surveyed: true, ..Shape::TWENTY };

pub async fn idle(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let machine = world.machine("a").await;
    world.deploy([App::deployment("web", 30)]).await;
    fleet::make_groups(
        &world,
        std::slice::from_ref(&machine),
        Shape { candidates: 10, others: 0, used: 3, ..Shape::TWENTY },
    );
    let agent = world.agent(&machine, &["--queue-url", &world.aws.queue_url()]).await;
    agent.says("start-up is over").await;
    let cpu_seconds = || tools::cpu_seconds(agent.id());
    let imds_calls = || world.aws.account().instance(&machine.id).imds_calls as f64;
    let before = (cpu_seconds(), imds_calls());
    tokio::time::sleep(seconds(20)).await;
    vec![
        ("memory, MiB", agent.memory("VmRSS")),
        ("CPU, % of a core", (cpu_seconds() - before.0) / 20.0 * 100.0),
        ("IMDS calls a second", (imds_calls() - before.1) / 20.0),
        ("binary, MiB", std::fs::metadata(bench.binary).unwrap().len() as f64 / f64::from(1 << 20)),
    ]
}

pub async fn fleet(bench: &Bench<'_>, shape: Shape) -> Figures {
    let departure = fleet::scale_in(&bench.world().await, shape).await;
    vec![
        ("all deregistered, s", departure.deregistered.as_secs_f64()),
        ("all hooks completed, s", departure.completed.as_secs_f64()),
        ("ELB calls", departure.calls as f64),
        ("throttled", departure.throttled as f64),
    ]
}

/// One real agent leads while 1,250 of 5,000 instances leave. The benchmark writes the other Nodes' requests itself.
pub async fn leader_of_a_wave(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let (leader, others) = (world.machine("leader").await, world.machines(1249).await);
    let staying = (0..3750).map(|index| world.launch(&format!("staying-{index}")));
    let all: Vec<Machine> = others.iter().cloned().chain([leader.clone()]).chain(staying).collect();
    fleet::make_groups(&world, &all, Shape { delay: 300, ..Shape::FIFTY });
    let groups: Vec<String> = world.aws.account().balancers.values().map(Balancer::arn).collect();
    let agent = world.agent(&leader, &[]).await;
    agent.says("start-up is over").await;

    let publication = async || {
        let shared = world.get("/api/v1/namespaces/{ns}/configmaps/lastcall-survey").await;
        serde_json::from_str::<Value>(shared["data"]["load-balancers"].as_str().unwrap()).unwrap()
    };
    let ask = async |questions: &dyn Fn(usize, &Machine) -> Value, number: &Value| {
        let post = async |(index, machine): (usize, &Machine)| {
            let request = json!({"publication": number, "scope": {"vpc": VPC, "named": []}, "questions": questions(index * 4, machine)}).to_string();
            let metadata = json!({"labels": {REQUEST: world.name}, "annotations": {REQUEST: request}});
            world.patch_node(machine, json!({"metadata": metadata})).await;
        };
        stream::iter(others.iter().enumerate()).for_each_concurrent(20, post).await;
    };
    let began = Instant::now();
    world.aws.account().scale_in(&leader.id);
    ask(&|id, machine| json!([[id, {"discover": {"instance": machine.id}}]]), &json!(0)).await;
    let number = eventually("every search is answered", async || {
        let publication = publication().await;
        let found = publication["replies"].as_array()?.iter().filter(|reply| reply[0]["found"]["soFar"]["unread"] == 0);
        (found.map(|reply| reply[1].as_array().unwrap().len()).sum::<usize>() >= others.len())
            .then(|| publication["number"].clone())
    })
    .await;
    let deregistrations = |id: usize, machine: &Machine| {
        let each = |(group, id)| json!([id, {"deregister": [group, [{"id": machine.id, "port": 30080}]]}]);
        groups.iter().zip(id + 1..).map(each).collect()
    };
    ask(&deregistrations, &number).await;
    until("all are deregistered", async || {
        let account = world.aws.account();
        let targets = account.balancers.values().flat_map(|group| &group.targets);
        targets.filter(|target| target.deregistered.is_some()).count() == 3 * 1250
    })
    .await;
    let calls = world.aws.calls("elasticloadbalancing").iter().filter(|call| call.at >= began).count();
    vec![
        ("all deregistered, s", began.elapsed().as_secs_f64()),
        ("ELB calls", calls as f64),
        ("peak memory, MiB", agent.memory("VmHWM")),
    ]
}

/// The first survey of 3,000 groups, of which 500 are candidates, and then one node's drain.
pub async fn quota_of_groups(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let departure =
        fleet::scale_in(&world, Shape { nodes: 1, leaving: 1, candidates: 500, others: 2500, used: 3, ..SURVEYED })
            .await;
    let shared = world.get("/api/v1/namespaces/{ns}/configmaps/lastcall-survey").await;
    vec![
        ("deregistered, s", departure.deregistered.as_secs_f64()),
        ("hook completed, s", departure.completed.as_secs_f64()),
        ("ConfigMap, KiB", shared["data"]["load-balancers"].as_str().unwrap().len() as f64 / 1024.0),
        ("peak memory, MiB", departure.agents[0].memory("VmHWM")),
    ]
}

pub async fn relay(bench: &Bench<'_>) -> Figures {
    let times = fleet::relay(&bench.world().await, 40, 200, 10).await;
    vec![("slowest of 10 notices, s", times.iter().max().unwrap().as_secs_f64())]
}

/// On a node of 110 pods, in a cluster of 5,000 nodes.
pub async fn commands(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let (busy, empty) = (world.machine("busy").await, world.launch("empty"));
    world
        .deploy((0..55).map(|index| {
            App::deployment(&format!("app-{index}"), 2).service(json!({})).budget(json!({"maxUnavailable": 1}))
        }))
        .await;
    world.machines(4998).await;
    world.join(&empty).await;
    world.agent(&empty, &[]).await.says("start-up is over").await;
    let _agent = world.agent(&empty, &[]).await;
    let mut figures = Vec::new();
    for (figure, arguments) in [
        ("plan, s", ["plan", &busy.node].as_slice()),
        ("status, s", &["status"]),
        ("status of a node, s", &["status", &busy.node]),
        ("pause, s", &["pause"]),
        ("resume, s", &["resume", "--all"]),
        ("history, s", &["history"]),
        ("check, s", &["check", "--remote", "--node-name", &busy.node]),
        ("check of the cluster, s", &["check", "--remote"]),
        ("iam-policy, s", &["iam-policy", "--cluster=a"]),
        ("drain of an empty node, s", &["drain", &empty.node]),
        ("undrain, s", &["undrain", &empty.node]),
    ] {
        let began = Instant::now();
        let run = Run::of(world.command(None).await.env_remove("LASTCALL_NAMESPACE").args(arguments)).await;
        // Nearly all of the Nodes have no agent, which fails that check once they are 2 minutes old.
        assert!(run.code <= i32::from(figure == "check of the cluster, s"), "{run:?}");
        figures.push((figure, began.elapsed().as_secs_f64()));
    }
    figures
}

/// Each of 200 nodes has an app of its own, so each has to be planned.
pub async fn check_of_many_apps(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let app = |machine: &Machine| App::deployment(&machine.node, 1).service(json!({})).on([machine]);
    world.deploy(world.machines(200).await.iter().map(app)).await;
    let (began, before) = (Instant::now(), world.plane.cpu_seconds());
    let run = world.lastcall(&["check", "--remote"]).await;
    assert!(run.stdout.contains("200 apps would move without harm"), "{run:?}");
    vec![("check, s", began.elapsed().as_secs_f64()), ("control plane's CPU, s", world.plane.cpu_seconds() - before)]
}

/// With 100 Auto Scaling groups, on moto, whose own time is most of it.
pub async fn setup(bench: &Bench<'_>) -> Figures {
    const CREATE: &str = "import boto3, sys
client = boto3.Session('sandbox', 'sandbox', region_name='eu-west-1').client('autoscaling', endpoint_url=sys.argv[1])
client.create_launch_configuration(LaunchConfigurationName='a', ImageId='ami-0a', InstanceType='m5.large')
for index in range(100):
    client.create_auto_scaling_group(AutoScalingGroupName=f'a-{index}', LaunchConfigurationName='a', MinSize=0, MaxSize=1,
        AvailabilityZones=['eu-west-1a'], Tags=[{'Key': 'KubernetesCluster', 'Value': 'a'}])
print('null')";
    let (world, moto) = (bench.world().await, Moto::start(CREATE).await);
    tokio::join!(world.machines(100), moto.step(&[]));
    std::fs::write(world.plane.folder.join("old-values.yaml"), "enableRebalanceDraining: true").unwrap();
    let mut figures = Vec::new();
    for (figure, arguments) in [
        ("setup, s", ["setup", "--cluster=a", "--queue", "--yes"].as_slice()),
        ("setup again, s", &["setup", "--cluster=a", "--queue", "--yes"]),
        ("setup --remove, s", &["setup", "--cluster=a", "--remove", "--yes"]),
        ("migrate, s", &["migrate", "old-values.yaml"]),
    ] {
        let began = Instant::now();
        let run = Run::of(world.command(None).await.env("AWS_ENDPOINT_URL", &moto.url).args(arguments)).await;
        assert_eq!(run.code, 0, "{run:?}");
        figures.push((figure, began.elapsed().as_secs_f64()));
    }
    figures
}
