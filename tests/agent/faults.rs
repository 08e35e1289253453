//! The real binary under crashes, misbehaving services, and long use.

use std::process::Stdio;

use futures::future::join_all;
use sandbox::consul::{Consul, Writer};
use sandbox::{Behaviour, Proxy};
use tokio::process::{Child, Command};

use crate::support::*;

const SECRET: &str = "s3cret-0f-the-sandbox";
const MISBEHAVIOURS: [Behaviour; 6] = [
    Behaviour::Hang,
    Behaviour::Reset,
    Behaviour::Answer(403, "Forbidden"),
    Behaviour::Answer(429, "Too Many Requests"),
    Behaviour::Answer(500, ""),
    Behaviour::Answer(200, "\u{1}<html>{\"garbage"),
];
const EXPIRED_WATCH: Behaviour = Behaviour::Answer(
    200,
    "{\"type\":\"ERROR\",\"object\":{\"kind\":\"Status\",\"status\":\"Failure\",\"reason\":\"Expired\",\"code\":410}}\n",
);

fn port_of(address: &str) -> u16 {
    address.rsplit(':').next().unwrap().parse().unwrap()
}

async fn busy_node(replicas: usize) -> (World, Machine) {
    let (world, node, _spare) = two_nodes().await;
    world.aws.account().add_group(GROUP, vec![Hook::new("lastcall", 300).through(Envelope::Bare)]);
    world.add(Balancer::application("web", 3).with(&node.id, 30080));
    world.add(Balancer::new("classic", BalancerKind::Classic, 3).with(&node.id, 80));
    world
        .deploy([App::deployment("web", replicas)
            .max_surge(1)
            .on([&node])
            .starts_in(seconds(1))
            .budget(json!({"maxUnavailable": 0}))])
        .await;
    (world, node)
}

/// Nothing was completed early, and nothing is left behind.
async fn ends_well(world: &World, node: &Machine, replicas: usize) {
    let completed = world.completed(node).await;
    for balancer in ["web", "classic"].map(|name| world.balancer(name)) {
        assert!(completed >= balancer.deregistered(&node.id).unwrap() + balancer.delay, "{}", balancer.name);
    }
    assert!(world.pods_on(node, "web").iter().all(|pod| pod.evicted));
    world.settled("web", replicas).await;
    assert_eq!(world.extremes("web").fewest_ready, replicas);
}

#[tokio::test]
async fn fifty_kills_at_random_moments_harm_nothing() {
    early().await;
    let seed = fastrand::u64(..);
    println!("the moments come from seed {seed}");
    let (mut random, mut kills) = (fastrand::Rng::with_seed(seed), 0);
    while kills < 50 {
        let (world, node) = busy_node(8).await;
        world.scale_in(&node);
        while kills < 50 && !world.is_completed(&node) {
            let mut agent = world.start_agent(&node, &[]).await;
            sleep(millis(random.u64(0..900))).await;
            agent.stop("KILL").await;
            kills += 1;
        }
        let _agent = world.start_agent(&node, &[]).await;
        ends_well(&world, &node, 8).await;
    }
}

/// Sends the command's Kubernetes calls through a proxy. kubectl ends the TLS, so that answers can be made up.
async fn before_kubernetes(world: &World, token: &str, command: &mut Command) -> (Proxy, Child) {
    let (port, mut kubectl) = (sandbox::free_port(), Command::from(world.plane.kubectl()));
    kubectl.args(["proxy", "--port", &port.to_string()]).stdout(Stdio::null()).stderr(Stdio::null());
    let kubectl = kubectl.kill_on_drop(true).spawn().unwrap();
    until("kubectl listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    let proxy = Proxy::start(port).await;
    let file = world.plane.folder.join(format!("{}-plain", world.name));
    std::fs::write(&file, world.plane.kubeconfig(proxy.port, token, &world.name).replace("https:", "http:")).unwrap();
    command.env("KUBECONFIG", file);
    (proxy, kubectl)
}

async fn failures(agent: &Agent) -> u32 {
    let metrics = agent.get("/metrics").await.1;
    let counts = metrics.lines().filter(|line| line.starts_with("lastcall_call_failures_total{"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
}

/// From the scale-in, the service behind `variable` misbehaves in each way in turn, until the agent has run into that.
async fn drain_while(variable: &str, misbehaviours: &[Behaviour], consul: Option<&Consul>) {
    let (world, node) = busy_node(1).await;
    let mut command = world.command(Some(&node)).await;
    command.args(["run", "--queue-url", &world.aws.queue_url()]).env("AWS_SECRET_ACCESS_KEY", SECRET);
    let (mut _kubectl, token) = (None, world.token(&node).await);
    let proxy = match variable {
        "KUBECONFIG" => {
            let (proxy, kubectl) = before_kubernetes(&world, &token, &mut command).await;
            _kubectl = Some(kubectl);
            proxy
        }
        "CONSUL_HTTP_ADDR" => {
            let consul = consul.unwrap();
            consul.register(&world, "web", Writer::default());
            let proxy = Proxy::start(port_of(&consul.address)).await;
            command.env(variable, proxy.url()).env("CONSUL_HTTP_TOKEN", SECRET);
            proxy
        }
        _ => {
            let proxy = Proxy::start(port_of(&world.aws.url)).await;
            let path = if variable.contains("METADATA") { format!("/imds/{}", node.id) } else { String::new() };
            command.env(variable, proxy.url() + &path);
            proxy
        }
    };
    let agent = Agent::spawn(command, &node.node).ready().await;
    proxy.behave(misbehaviours[0]);
    world.scale_in(&node);
    // Kubernetes and Consul get a drain for each way, since a drain may not call them again.
    for (index, misbehaviour) in misbehaviours.iter().enumerate().filter(|_| misbehaviours.len() > 1) {
        if index > 0 {
            proxy.behave(*misbehaviour);
        }
        let (met, counted) = (proxy.faults(), failures(&agent).await);
        let has_counted = async || proxy.faults() > met && failures(&agent).await > counted;
        until(&format!("the agent counts {misbehaviour:?} as a failure"), has_counted).await;
    }
    until(&format!("the agent reports {misbehaviours:?}"), async || {
        let has_counted = failures(&agent).await > 0;
        has_counted || world.condition(&node).await["reason"] == "Blocked" || !agent.lines("cannot watch").is_empty()
    })
    .await;
    proxy.behave(Behaviour::Forward);
    ends_well(&world, &node, 1).await;
    assert_eq!([agent.lines(SECRET), agent.lines(&token)].concat(), [] as [Value; 0]);
}

#[tokio::test]
async fn imds_misbehaves() {
    drain_while("AWS_EC2_METADATA_SERVICE_ENDPOINT", &MISBEHAVIOURS, None).await;
}

#[tokio::test]
async fn the_queue_misbehaves() {
    early().await;
    drain_while("AWS_ENDPOINT_URL_SQS", &MISBEHAVIOURS, None).await;
}

#[tokio::test]
async fn auto_scaling_misbehaves() {
    drain_while("AWS_ENDPOINT_URL_AUTO_SCALING", &MISBEHAVIOURS, None).await;
}

#[tokio::test]
async fn load_balancing_misbehaves() {
    drain_while("AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING_V2", &MISBEHAVIOURS, None).await;
}

#[tokio::test]
async fn classic_load_balancing_misbehaves() {
    drain_while("AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING", &MISBEHAVIOURS, None).await;
}

#[tokio::test]
async fn kubernetes_misbehaves_or_expires_the_watches() {
    heavy().await;
    let misbehaviours = [&MISBEHAVIOURS[..], &[EXPIRED_WATCH]].concat();
    join_all(misbehaviours.chunks(1).map(|one| drain_while("KUBECONFIG", one, None))).await;
}

#[tokio::test]
async fn a_proxys_own_page_does_not_pass_for_a_write_that_returns_nothing() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    let (proxy, mut command) = (Proxy::start(port_of(&world.aws.url)).await, world.command(Some(&node)).await);
    command.arg("run").env("AWS_ENDPOINT_URL", proxy.url());
    let agent = Agent::spawn(command, &node.node).ready().await;
    let page_for = |action: &'static str| proxy.behave(Behaviour::AnswerSome(action, 200, "<html>Sign in</html>"));
    let is_noticed = async |operation: &str| {
        let fails = async || agent.lines("such as a proxy").iter().any(|line| line["operation"] == operation);
        until(&format!("{operation} fails"), fails).await;
        proxy.behave(Behaviour::Forward);
    };
    agent.says("start-up is over").await;
    world.request_drain(&node).await;
    world.drained(&node).await;

    page_for("Action=RegisterTargets");
    world.withdraw_drain(&node).await;
    is_noticed("change_targets").await;
    world.back_in_service(&node).await;
    assert!(world.balancer("web").is_registered(&node.id, 80));

    page_for("Action=CompleteLifecycleAction");
    world.scale_in(&node);
    is_noticed("complete_hook").await;
    world.completed(&node).await;
}

async fn agent_behind(world: &World, node: &Machine, behaviour: Behaviour) -> (Agent, Proxy, Child) {
    let mut command = world.command(Some(node)).await;
    let (proxy, kubectl) = before_kubernetes(world, &world.token(node).await, command.arg("run")).await;
    proxy.behave(behaviour);
    (Agent::spawn(command, &node.node), proxy, kubectl)
}

#[tokio::test]
async fn a_watch_that_a_proxy_ends_at_once_is_reported() {
    let (world, node) = busy_node(1).await;
    let (agent, proxy, _kubectl) = agent_behind(&world, &node, Behaviour::AnswerSome("watch=true", 200, "")).await;
    agent.says("ended as soon as it began").await;
    world.scale_in(&node);
    proxy.behave(Behaviour::Forward);
    ends_well(&world, &node, 1).await;
}

#[tokio::test]
async fn failed_discovery_holds_up_no_pod() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("web", 1).service(json!({})).on([&node])]).await;
    let broken = Behaviour::AnswerSome("/apis/elbv2.k8s.aws/v1beta1 ", 500, "");
    let _running = agent_behind(&world, &node, broken).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    assert_eq!(world.extremes("web").fewest_ready, 1);
}

#[tokio::test]
async fn a_node_leaves_its_balancers_while_writes_hang() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    let _agent = world.agent(&node, &[]).await;
    let webhook = Proxy::start(0).await;
    webhook.behave(Behaviour::Hang);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["configmaps"]});
    let hook = json!({
        "name": "hang.example.com", "rules": [rule], "timeoutSeconds": 30,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.name}},
        "clientConfig": {"url": webhook.url().replace("http:", "https:")},
        "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    let (path, configuration) = (
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
        json!({"metadata": {"name": world.name}, "webhooks": [hook]}),
    );
    world.request("POST", path, configuration).await.unwrap();
    let probe = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "probe-"}});
    until("writes hang", async || {
        let write = world.request("POST", "/api/v1/namespaces/{ns}/configmaps?dryRun=All", probe.clone());
        tokio::time::timeout(seconds(2), write).await.is_err()
    })
    .await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(!world.balancer("web").holds(&node.id));
}

#[tokio::test]
async fn consul_misbehaves() {
    heavy().await;
    let consul = Consul::start(json!({})).await;
    join_all(MISBEHAVIOURS.chunks(1).map(|one| drain_while("CONSUL_HTTP_ADDR", one, Some(&consul)))).await;
}

#[tokio::test]
async fn rotated_credentials_are_picked_up() {
    early().await;
    let (mut world, node) = busy_node(1).await;
    world.withhold("nothing").await;
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    let keys = |id: &str, lifetime: i64| {
        json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": SECRET, "Expiration": timestamp(lifetime)})
            .to_string()
    };
    let token_file = format!("\"tokenFile\":{}", json!(folder.path().join("token")));
    write(
        "kubeconfig",
        world.plane.kubeconfig(world.plane.port, "", &world.name).replace("\"token\":\"\"", &token_file),
    );
    write("config", format!("[default]\ncredential_process = cat {}\n", folder.path().join("keys").display()));
    write("keys", keys("first", 45));
    write("token", world.token(&node).await);
    let mut command = world.command(Some(&node)).await;
    command.arg("run").env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY").env("PATH", "/usr/bin:/bin");
    command.env("KUBECONFIG", folder.path().join("kubeconfig")).env("AWS_CONFIG_FILE", folder.path().join("config"));
    let agent = Agent::spawn(command, &node.node).ready().await;
    agent.says("start-up is over").await;
    assert!(!world.aws.calls("").is_empty());

    // A new account of the same name has the same rights, and the old one's tokens are void.
    world.request("DELETE", "/api/v1/namespaces/{ns}/serviceaccounts/restricted", Value::Null).await.unwrap();
    world.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "restricted"}})).await;
    write("token", world.token(&node).await);
    write("keys", keys("second", 3600));
    world.aws.account().revoked_keys.push("first".into());
    world.deploy([App::pod("outlasts-the-token-cache").on([&node]).stops_in(seconds(15))]).await;
    world.scale_in(&node);
    ends_well(&world, &node, 1).await;
    assert_eq!(agent.lines(SECRET), [] as [Value; 0]);
}

#[tokio::test]
async fn the_largest_and_deepest_messages_fit_under_a_memory_cap() {
    let (world, node) = one_node().await;
    let plain = world.command(Some(&node)).await;
    let mut capped = Command::new("/bin/sh");
    capped.env_clear().envs(plain.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    capped.args([
        "-c",
        "ulimit -d 98304 && exec \"$@\"",
        "sh",
        &binary(),
        "run",
        "--queue-url",
        &world.aws.queue_url(),
    ]);
    let _agent = Agent::spawn(capped, &node.node).ready().await;
    for opening in ["[", "{\"a\":", "{\"detail\":", "\"\\"] {
        for size in [1 << 20, 200_000].repeat(5) {
            world.aws.account().queue.send(opening.repeat(size / opening.len()));
        }
    }
    world.aws.account().queue.send(spot_warning(&node));
    world.drained(&node).await;
    queue_is_empty(&world).await;
}

#[tokio::test]
async fn a_hundred_drains_and_returns_and_a_rest_leave_memory_and_descriptors_flat() {
    at_once();
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 60).with(&node.id, 30080));
    world.deploy([App::deployment("web", 1)]).await;
    let agent = world.agent(&node, &[]).await;
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", agent.id())).unwrap().count();
    let mut warm = (0.0, 0);
    for cycle in 0..110 {
        world.request_drain(&node).await;
        until("it has left", async || !world.balancer("web").is_registered(&node.id, 30080)).await;
        world.withdraw_drain(&node).await;
        world.back_in_service(&node).await;
        if cycle < 10 {
            warm = (agent.memory("RssAnon"), descriptors());
        }
    }
    let polls = || world.aws.account().instance(&node.id).imds_calls;
    let before = polls();
    until("it has rested", async || polls() >= before + 80).await;
    // Pools may keep a few more connections.
    assert!(
        agent.memory("RssAnon") < warm.0 + 1.5 && descriptors() <= warm.1 + 4,
        "{warm:?} grew to {} and {}",
        agent.memory("RssAnon"),
        descriptors()
    );
    world.settled("web", 1).await;
}
