//! Leaving Consul's catalog. Consul is real; consul-k8s is a stand-in.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Request;
use lastcall::model::time::Time;
use sandbox::PodRecord;
use sandbox::consul::{Consul, ROOT_TOKEN, SYNC_NODE, Writer, instance_id, registration};

use crate::support::*;

async fn agent_with(world: &World, node: &Machine, variables: &[(&str, &str)]) -> Agent {
    let mut command = world.command(Some(node)).await;
    command.arg("run").envs(variables.iter().copied());
    Agent::spawn(command, &node.node).ready().await
}

async fn agent(world: &World, node: &Machine, consul: &Consul) -> Agent {
    agent_with(world, node, &[("CONSUL_HTTP_ADDR", &consul.address)]).await
}

async fn admin(world: &World, address: &str, token: &str, arguments: &[&str]) -> Run {
    Run::of(world.command(None).await.args(arguments).env("CONSUL_HTTP_ADDR", address).env("CONSUL_HTTP_TOKEN", token))
        .await
}

fn virtual_node(node: &Machine) -> String {
    format!("{}-virtual", node.node)
}

async fn registered(consul: &Consul, holder: &str, count: usize) {
    until(&format!("{holder} has {count} services"), async || {
        consul.services_on(holder).await.is_some_and(|ids| ids.len() == count)
    })
    .await;
}

/// Registers an instance for a pod that does not exist, and returns its id.
async fn leftover(consul: &Consul, node: &str, app: &str, synced: bool) -> String {
    let pod = PodRecord {
        name: format!("{app}-0"),
        app: app.into(),
        node: Some(node.into()),
        address: Some(format!("10.9.9.{}", node.len())),
        ..Default::default()
    };
    consul.put("catalog/register", registration("gone", "no-such-uid", &pod, synced)).await;
    instance_id(&pod, synced)
}

async fn empty_node(consul: &Consul, name: &str, extra: Value) {
    let mut node = json!({"Node": name, "Address": "127.0.0.1", "NodeMeta": {"synthetic-node": "true"}});
    node.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    consul.put("catalog/register", node).await;
}

/// Forwards to Consul and counts the requests. With `filtered`, it adds the header by which Consul 1.11 and later flag a filtered list.
async fn front(world: &World, consul: &Consul, filtered: bool) -> (String, Arc<AtomicUsize>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, count, behind) =
        (listener.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(0)), consul.address.clone());
    let (counter, client) = (count.clone(), reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap());
    let forward = move |request: Request| async move {
        counter.fetch_add(1, Ordering::Relaxed);
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let answer =
            client.request(head.method, format!("http://{behind}{}", head.uri)).body(body).send().await.unwrap();
        (answer.status(), [("X-Consul-Results-Filtered-By-ACLs", filtered.to_string())], answer.text().await.unwrap())
    };
    world.spawn(async { axum::serve(listener, axum::Router::new().fallback(forward)).await.unwrap() });
    (address, count)
}

#[tokio::test]
async fn instances_turn_critical_before_their_pods_stop_and_no_service_loses_a_healthy_one() {
    early().await;
    let ((world, node, spare), consul) = tokio::join!(two_nodes(), Consul::start(json!({})));
    let apps = [App::deployment("mesh", 2), App::deployment("synced", 1), App::stateful_set("store", 1)];
    world.deploy(apps.map(|app| app.on([&node]).service(json!({})).stops_in(seconds(1)))).await;
    consul.register(&world, "mesh", Writer { lag: seconds(3), cleans_up: Some(seconds(1)), synced: false });
    consul.register(&world, "synced", Writer { lag: seconds(3), cleans_up: None, synced: true });
    consul.register(&world, "store", Writer::default());
    let elsewhere = leftover(&consul, &spare.node, "elsewhere", true).await;
    registered(&consul, &virtual_node(&node), 3).await;
    // Catalog sync's instances of an Ingress, by its host and by its load balancer's address, which name the first pod.
    let ingresses = ["shop.example", "192.0.2.1"]
        .map(|host| PodRecord { address: Some(host.into()), ..world.pods("synced")[0].clone() });
    for ingress in &ingresses {
        let mut entry = registration(&world.name, "", ingress, true);
        entry["Service"]["Service"] = json!("shop");
        consul.put("catalog/register", entry).await;
    }
    registered(&consul, SYNC_NODE, 4).await;
    let plan = admin(&world, &consul.address, "", &["plan", &node.node]).await.stdout;
    assert_eq!(plan.matches("1 Consul instance critical first").count(), 4, "{plan}");

    consul.watch(&world);
    let _agent = agent(&world, &node, &consul).await;
    world.scale_in(&node);
    let completed = world.completed(&node).await;

    let history = consul.history();
    assert_eq!((history.fewest_healthy["mesh"], history.fewest_healthy["synced"]), (2, 1));
    for pod in world.pods_on(&node, "") {
        // The history is sampled, so it sees each change a little late.
        assert!(
            pod.told_to_stop.unwrap() >= history.critical[&instance_id(&pod, pod.app == "synced")] + seconds(4),
            "{}",
            pod.name
        );
    }
    assert!(completed >= first_stopped(&world, &node, "synced") + seconds(11), "consul-k8s did not get its turn");
    assert_eq!(consul.services_on(&virtual_node(&node)).await, None);
    assert!(consul.services_on(&virtual_node(&spare)).await.unwrap().contains(&"store-0-store".to_owned()));
    let mut expected = vec![elsewhere, instance_id(&world.pods_on(&spare, "synced")[0], true)];
    expected.extend(ingresses.iter().map(|ingress| instance_id(ingress, true)));
    expected.sort();
    assert_eq!(history.fewest_healthy["shop"], 2);
    assert_eq!(consul.services_on(SYNC_NODE).await.unwrap(), expected);
}

#[tokio::test]
async fn a_sibling_that_is_leaving_too_does_not_stand_in_for_a_replacement() {
    early().await;
    let ((world, node, spare), consul) = tokio::join!(two_nodes(), Consul::start(json!({})));
    world.deploy([App::deployment("mesh", 2).max_surge(2).on([&node]).service(json!({}))]).await;
    let register = async |machine: &Machine, index: usize| {
        let name = world.pods_on(machine, "mesh")[index].name.clone();
        let pods = world.records().lock().unwrap().pods.clone();
        let (uid, pod) = pods.iter().find(|(_, pod)| pod.name == name).unwrap();
        consul.put("catalog/register", registration(&world.name, uid, pod, false)).await;
    };
    register(&node, 0).await;
    register(&node, 1).await;
    consul.watch(&world);
    let _agent = agent(&world, &node, &consul).await;
    world.scale_in(&node);
    until("both replacements are ready", async || {
        world.pods_on(&spare, "mesh").iter().filter(|pod| pod.ready).count() == 2
    })
    .await;

    register(&spare, 0).await;
    until("an old pod is evicted", async || world.pods_on(&node, "mesh").iter().any(|pod| pod.evicted)).await;
    assert_eq!(consul.history().critical.len(), 1);
    register(&spare, 1).await;
    world.emptied(&node, "mesh").await;
    assert_eq!(consul.history().fewest_healthy["mesh"], 2);
}

#[tokio::test]
async fn a_critical_pod_comes_back_when_a_replacement_fails() {
    let ((world, node, spare), consul) = tokio::join!(two_nodes(), Consul::start(json!({})));
    world.deploy([App::deployment("mesh", 2).max_surge(2).on([&node]).service(json!({}))]).await;
    consul.register(&world, "mesh", Writer::default());
    registered(&consul, &virtual_node(&node), 2).await;
    let variables = [("CONSUL_HTTP_ADDR", consul.address.as_str()), ("LASTCALL_CONSUL_BUFFER", "1h")];
    let _agent = agent_with(&world, &node, &variables).await;
    world.request_drain(&node).await;
    let critical = async || consul.get("health/state/critical").await.as_array().unwrap().len();
    until("both are critical", async || critical().await == 2).await;

    let pod = |name: &str| format!("/api/v1/namespaces/{{ns}}/pods/{name}");
    let old = world.get(&pod(&world.pods_on(&node, "mesh")[0].name)).await;
    let lapses: Time = serde_json::from_value(old["metadata"]["annotations"]["lastcall/leaving"].clone()).unwrap();
    let broken = json!({"metadata": {"annotations": {"sandbox/broken": "CrashLoopBackOff"}}});
    world.patch(&pod(&world.pods_on(&spare, "mesh")[0].name), broken).await;
    until("one is back", async || critical().await < 2).await;
    assert!(Time::now() + seconds(5) < lapses, "each counted on the other until their marks lapsed");
}

#[tokio::test]
async fn an_instance_of_an_earlier_pod_of_the_same_name_turns_critical_while_the_present_one_stays_healthy() {
    let ((world, node), consul) = tokio::join!(one_node(), Consul::start(json!({})));
    world.deploy([immovable("store-0")]).await;
    consul.register(&world, "store", Writer::default());
    let earlier = PodRecord { app: "earlier".into(), ..world.pods("store-0")[0].clone() };
    consul.put("catalog/register", registration(&world.name, "an-earlier-uid", &earlier, false)).await;
    registered(&consul, &virtual_node(&node), 2).await;
    consul.watch(&world);
    let _agent = agent(&world, &node, &consul).await;
    world.scale_in(&node);
    world.waits_for(&node, "PodDisruptionBudget").await;
    until("an instance is critical", async || !consul.history().critical.is_empty()).await;
    assert_eq!(consul.history().critical.keys().collect::<Vec<_>>(), ["store-0-earlier"]);
}

#[tokio::test]
async fn health_follows_the_endpoints_and_a_withdrawn_drain_removes_our_checks() {
    let ((world, node), consul) = tokio::join!(one_node(), Consul::start(json!({})));
    world
        .deploy([
            App::pod("leaving"),
            immovable("unready").service(json!({})),
            immovable("published").service(json!({"publishNotReadyAddresses": true})),
        ])
        .await;
    for app in ["published", "unready"] {
        let annotations = json!({"sandbox/broken": "CrashLoopBackOff", "lastcall/wait": "true"});
        world
            .patch(&format!("/api/v1/namespaces/{{ns}}/pods/{app}"), json!({"metadata": {"annotations": annotations}}))
            .await;
    }
    consul.register(&world, "", Writer::default());
    registered(&consul, &virtual_node(&node), 3).await;
    let variables = [("CONSUL_HTTP_ADDR", consul.address.as_str()), ("LASTCALL_CONSUL_BUFFER", "1h")];
    let mut first = agent_with(&world, &node, &variables).await;
    world.request_drain(&node).await;
    let critical = async || {
        consul
            .get("health/state/critical")
            .await
            .as_array()
            .unwrap()
            .iter()
            .map(|check| check["ServiceID"].clone())
            .collect::<Vec<_>>()
    };
    until("two are critical", async || {
        critical().await == ["leaving-leaving", "unready-unready"] && world.saved(&node).await["inConsul"] == true
    })
    .await;
    first.stop("KILL").await;

    world.withdraw_drain(&node).await;
    let _second = agent_with(&world, &node, &variables).await;
    world.back_in_service(&node).await;
    assert_eq!((critical().await.len(), consul.services_on(&virtual_node(&node)).await.unwrap().len()), (0, 3));
}

#[tokio::test]
async fn a_virtual_node_stays_if_it_has_any_service_or_an_agent_or_its_listing_is_filtered() {
    let (world, consul) = tokio::join!(world(), Consul::start(json!({})));
    let machines = world.machines(4).await;
    let extras = [
        json!({"Service": {"Service": "foreign", "Kind": "mesh-gateway", "Port": 1}}),
        json!({"ID": "40e4a748-2192-161a-0510-9bf59fe950b5"}),
        json!({}),
        json!({}),
    ];
    let addresses =
        [consul.address.clone(), consul.address.clone(), front(&world, &consul, true).await.0, consul.address.clone()];
    for (index, machine) in machines.iter().enumerate() {
        empty_node(&consul, &virtual_node(machine), extras[index].clone()).await;
        let agent = agent_with(&world, machine, &[("CONSUL_HTTP_ADDR", &addresses[index])]).await;
        world.scale_in(machine);
        world.completed(machine).await;
        assert_eq!(consul.services_on(&virtual_node(machine)).await.is_some(), index < 3, "{index}: {:?}", agent.log());
    }
}

#[tokio::test]
async fn with_acls_the_documented_policy_drains_and_a_node_with_a_hidden_service_stays() {
    early().await;
    let acl = json!({"primary_datacenter": "dc1", "acl": {"enabled": true, "default_policy": "deny", "tokens": {"master": ROOT_TOKEN}}});
    let ((world, node), consul) = tokio::join!(one_node(), Consul::start(acl));
    let token = async |name: &str, rules: String| {
        consul.put("acl/policy", json!({"Name": name, "Rules": rules})).await;
        consul.put("acl/token", json!({"Policies": [{"Name": name}]})).await["SecretID"].as_str().unwrap().to_owned()
    };
    let documented =
        include_str!("../../docs/consul.md").split("```").find_map(|block| block.strip_prefix("hcl")).unwrap();
    let ours = token("ours", format!("{documented}\nservice \"hidden\" {{ policy = \"deny\" }}")).await;
    let reader = token("reader", documented.replace("write", "read")).await;
    world.deploy([App::pod("web")]).await;
    consul.register(&world, "web", Writer::default());
    empty_node(&consul, &virtual_node(&node), json!({"Service": {"Service": "hidden"}})).await;
    registered(&consul, &virtual_node(&node), 2).await;
    for (token, verdict) in [(&reader, "permission denied"), (&ours, "an ACL may hide services")] {
        let said =
            admin(&world, &consul.address, token, &["check", "--remote", "--node-name", &node.node]).await.stdout;
        assert!(said.contains(verdict), "{said}");
    }

    consul.watch(&world);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{ours}\r\n")).unwrap();
    let agent = agent_with(
        &world,
        &node,
        &[("CONSUL_HTTP_ADDR", &consul.address), ("CONSUL_HTTP_TOKEN_FILE", file.path().to_str().unwrap())],
    )
    .await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(
        consul.history().critical.contains_key("web-web")
            && agent.lines(&ours).is_empty()
            && agent.lines("ConsulTrouble").is_empty()
    );
    assert_eq!(admin(&world, &consul.address, &ours, &["consul", "prune", "--yes"]).await.code, 1);
    assert_eq!(consul.services_on(&virtual_node(&node)).await.unwrap(), ["hidden"]);
}

#[tokio::test]
async fn consuls_tls_variables_are_followed() {
    let folder = tempfile::tempdir().unwrap();
    for what in [["ca", "create"].as_slice(), &["cert", "create", "-server"], &["cert", "create", "-cli"]] {
        sandbox::tools::run(
            std::process::Command::new(sandbox::tools::consul()).env_clear().current_dir(&folder).arg("tls").args(what),
        );
    }
    let (file, port) = (|name: &str| folder.path().join(format!("{name}.pem")), sandbox::free_port());
    let tls = json!({"ca_file": file("consul-agent-ca"), "cert_file": file("dc1-server-consul-0"), "key_file": file("dc1-server-consul-0-key"),
        "verify_incoming_https": true, "ports": {"https": port}});
    let (world, _consul) = tokio::join!(world(), Consul::start(tls));
    let sound = [
        ("CONSUL_CACERT", file("consul-agent-ca")),
        ("CONSUL_CLIENT_CERT", file("dc1-cli-consul-0")),
        ("CONSUL_CLIENT_KEY", file("dc1-cli-consul-0-key")),
        ("CONSUL_TLS_SERVER_NAME", "server.dc1.consul".into()),
        ("CONSUL_HTTP_ADDR", format!("127.0.0.1:{port}").into()),
        ("CONSUL_HTTP_SSL", "true".into()),
    ];
    for (change, code) in [
        (("CONSUL_HTTP_SSL", "TRUE"), 0),
        (("CONSUL_TLS_SERVER_NAME", "other.invalid"), 3),
        (("CONSUL_CACERT", ""), 3),
        (("CONSUL_CLIENT_KEY", ""), 2),
    ] {
        let run = Run::of(world.command(None).await.args(["consul", "prune"]).envs(sound.clone()).envs([change])).await;
        assert_eq!(run.code, code, "{change:?}: {run:?}");
    }
}

#[tokio::test]
async fn a_consul_that_hangs_or_is_down_is_reported_and_the_drain_goes_on() {
    for signal in ["STOP", "KILL"] {
        let ((world, node), consul) = tokio::join!(one_node(), Consul::start(json!({})));
        world.deploy([App::pod("web")]).await;
        consul.register(&world, "web", Writer::default());
        registered(&consul, &virtual_node(&node), 1).await;
        let _agent = agent(&world, &node, &consul).await;
        consul.signal(signal);
        world.scale_in(&node);
        world.completed(&node).await;
        assert!(
            world.pods("web")[0].evicted && world.event(&node, "ConsulTrouble").await.contains("Consul"),
            "{signal}"
        );
    }
}

#[tokio::test]
async fn a_full_nodes_instances_take_a_few_requests() {
    let ((world, node), consul) = tokio::join!(one_node(), Consul::start(json!({})));
    for index in 0..110 {
        leftover(&consul, &node.node, &format!("web-{index}"), true).await;
    }
    empty_node(&consul, &virtual_node(&node), json!({})).await;
    registered(&consul, SYNC_NODE, 110).await;
    let (address, requests) = front(&world, &consul, false).await;
    let _agent = agent_with(&world, &node, &[("CONSUL_HTTP_ADDR", &address)]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert_eq!(consul.services_on(SYNC_NODE).await.map(|ids| ids.len()), Some(0));
    assert_eq!(consul.services_on(&virtual_node(&node)).await, None);
    assert!(requests.load(Ordering::Relaxed) < 110, "{requests:?}");
}

#[tokio::test]
async fn dead_nodes_of_this_cluster_are_cleared_even_if_one_was_the_sweeper() {
    early().await;
    let (world, consul) = tokio::join!(world(), Consul::start(json!({})));
    let machines = world.machines(3).await;
    let mut agents = Vec::new();
    for machine in &machines {
        leftover(&consul, &machine.node, "web", false).await;
        leftover(&consul, &machine.node, &machine.node, true).await;
        agents.push(agent(&world, machine, &consul).await);
    }
    leftover(&consul, "another-clusters", "web", false).await;
    empty_node(&consul, "another-clusters-empty-virtual", json!({})).await;
    let shared = async |path: &str| {
        world.request("GET", &format!("{path}/lastcall-consul"), Value::Null).await.unwrap_or_default()
    };
    until("the nodes are known", async || {
        shared("/api/v1/namespaces/{ns}/configmaps").await.to_string().contains(&machines[2].node)
    })
    .await;
    let holder = shared("/apis/coordination.k8s.io/v1/namespaces/{ns}/leases").await["spec"]["holderIdentity"].clone();
    let sweeper = machines.iter().position(|machine| holder == machine.id).unwrap();
    let (dead, survivor) = ([sweeper, (sweeper + 1) % 3], &machines[(sweeper + 2) % 3]);

    for index in dead {
        agents[index].stop("KILL").await;
        world.request("DELETE", &format!("/api/v1/nodes/{}", machines[index].node), Value::Null).await.unwrap();
    }
    // This spares the survivor the wait for the Lease to expire.
    world
        .request("DELETE", "/apis/coordination.k8s.io/v1/namespaces/{ns}/leases/lastcall-consul", Value::Null)
        .await
        .unwrap();
    for index in dead {
        until("its virtual node is gone", async || consul.services_on(&virtual_node(&machines[index])).await.is_none())
            .await;
    }
    assert!(matches!(&consul.services_on(SYNC_NODE).await.unwrap()[..], [id] if id.starts_with(&survivor.node)));
    for (name, services) in
        [(virtual_node(survivor).as_str(), 1), ("another-clusters-virtual", 1), ("another-clusters-empty-virtual", 0)]
    {
        assert_eq!(consul.services_on(name).await.map(|ids| ids.len()), Some(services), "{name}");
    }
}

#[tokio::test]
async fn prune_lists_empty_virtual_nodes_and_removes_them_only_when_told() {
    let (world, consul) = tokio::join!(world(), Consul::start(json!({})));
    empty_node(&consul, "old-virtual", json!({})).await;
    empty_node(&consul, "agent-virtual", json!({"ID": "40e4a748-2192-161a-0510-9bf59fe950b5"})).await;
    empty_node(&consul, SYNC_NODE, json!({})).await;
    leftover(&consul, "busy", "web", false).await;
    let count = async || consul.get("catalog/nodes").await.as_array().unwrap().len();

    assert_eq!(
        (admin(&world, &consul.address, "", &["consul", "prune"]).await.stdout.as_str(), count().await),
        ("old-virtual\n", 5)
    );
    let removed = admin(&world, &consul.address, "", &["consul", "prune", "--yes", "-o", "json"]).await.json();
    assert_eq!((&removed["removed"], count().await), (&json!(["old-virtual"]), 4));
}
