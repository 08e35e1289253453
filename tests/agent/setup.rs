//! `lastcall setup` on moto, and the three commands of docs/install.md.

mod rules;

use std::process::Stdio;

use sandbox::aws::Group;
use sandbox::moto::Moto;
use sandbox::tools;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::*;

const SLUG: &str = "shop-example-com-951623a2";

struct Cluster {
    world: World,
    moto: Moto,
    kept_queue: String,
    /// Those that are meant to have an agent.
    machines: Vec<Machine>,
}

impl Cluster {
    async fn start() -> Self {
        heavy().await;
        let moto = Moto::start(include_str!("setup/account.py")).await;
        let world = World::new(ControlPlane::without_chart(), binary().as_ref()).await;
        let (made, mut machines) = (moto.step(&["create"]).await, Vec::new());
        for (group, ids) in made["instances"].as_object().unwrap() {
            for id in ids.as_array().unwrap().iter().filter(|_| !["etcd", "another-clusters"].contains(&&**group)) {
                let machine =
                    Machine { id: id.as_str().unwrap().into(), node: format!("node-{}", id.as_str().unwrap()) };
                world.aws.account().add_instance(&machine.id, &machine.node, Some(GROUP));
                world.join(&machine).await;
                let system = if group == "windows" { "windows" } else { "linux" };
                let labels = json!({"kubernetes.io/os": system, "kops.k8s.io/instancegroup": "nodes"});
                world.patch_node(&machine, json!({"metadata": {"labels": labels}})).await;
                machines.extend((system == "linux").then_some(machine));
            }
        }
        Self { world, moto, kept_queue: made["kept"].as_str().unwrap().into(), machines }
    }

    /// As an administrator whose profile is for another region, and who types `typed`.
    async fn shell(&self, line: &str, typed: &str, variables: &[(&str, &str)]) -> Run {
        let (base, mut shell) = (self.world.command(None).await, Command::new("bash"));
        let folders =
            [self.world.binary.parent().unwrap().to_owned(), tools::kubernetes(""), "/usr/bin".into(), "/bin".into()];
        shell.env_clear().envs(base.as_std().get_envs().map(|(name, value)| (name, value.unwrap())));
        shell.env_remove("LASTCALL_NAMESPACE").env("AWS_ENDPOINT_URL", &self.moto.url).env("AWS_REGION", "us-east-1");
        shell
            .env("PATH", std::env::join_paths(folders).unwrap())
            .env("CHART", "daemonset/chart")
            .env("BINARY", binary());
        shell.envs(variables.iter().copied()).current_dir(tools::checkout());
        shell.args(["-euc", &format!("lastcall() {{ \"$BINARY\" \"$@\"; }}\n{line}")]);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(typed.as_bytes()).await;
        child.wait_with_output().await.unwrap().into()
    }

    async fn run(&self, line: &str, code: i32) -> Run {
        let run = self.shell(line, "", &[]).await;
        assert_eq!(run.code, code, "{line}: {run:#?}");
        run
    }

    async fn show(&self) -> Value {
        self.moto.step(&["show"]).await
    }
}

fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "wanted {parts:?} in\n{text}");
}

fn groups_with(account: &Value, hook: &str) -> Vec<String> {
    let groups = account["hooks"].as_object().unwrap().iter();
    let having = groups.filter(|(_, hooks)| hooks.as_array().unwrap().contains(&json!(hook)));
    having.map(|(group, _)| group.split('.').next().unwrap().to_owned()).collect()
}

/// One control plane and one moto serve both parts, since starting them is most of the cost.
#[tokio::test]
async fn a_cluster_of_twelve_groups_is_set_up_checked_and_cleared() {
    let cluster = Cluster::start().await;
    setup_makes_only_what_is_missing_and_removes_only_its_own(&cluster).await;
    the_three_commands_of_the_manual_work_as_written(&cluster).await;
}

async fn setup_makes_only_what_is_missing_and_removes_only_its_own(cluster: &Cluster) {
    let (moto, all, before) = (&cluster.moto, "lastcall setup --queue --launch-hooks", cluster.show().await);
    assert_has(&cluster.run(all, 2).await.stderr, &["needs an answer, or --yes"]);
    assert_eq!(cluster.shell(all, "no\n", &[]).await.code, 1);
    assert_has(
        &cluster.run("lastcall setup --cluster shop-example-com --yes", 2).await.stderr,
        &["belong to shop.example.com"],
    );
    cluster.run(&format!("lastcall setup --queue-url {}-typo --yes", cluster.kept_queue), 3).await;
    let skipped =
        ["windows is skipped", "etcd is skipped", "left-out is skipped", "by-cloudformation keeps its hook lastcall"];
    assert_has(&cluster.run(&format!("{all} --dry-run"), 0).await.stdout, &skipped);
    let denied = ["autoscaling:PutLifecycleHook", "events:PutTargets", "iam:CreatePolicy"];
    let key = moto.step(&["add_user", &denied.join(",")]).await;
    let key = [("AWS_ACCESS_KEY_ID", key[0].as_str().unwrap()), ("AWS_SECRET_ACCESS_KEY", key[1].as_str().unwrap())];
    moto.step(&["enforce_after", "0"]).await;
    let refused = cluster.shell(&format!("{all} --yes --output json"), "", &key).await;
    moto.step(&["enforce_after", "inf"]).await;
    assert_eq!((refused.code, &refused.json()["missing_rights"]), (1, &json!(denied)), "{refused:#?}");
    assert_eq!(cluster.show().await, before);

    let first = cluster.run(&format!("{all} --yes --output json"), 0).await.json();
    let (made, queue) = (cluster.show().await, first["values"]["queueUrl"].as_str().unwrap());
    assert_eq!(
        groups_with(&made, &format!("lastcall-setup-{SLUG} autoscaling:EC2_INSTANCE_TERMINATING 300 CONTINUE")),
        [
            "control-plane",
            "nodes-a",
            "nodes-b",
            "untagged",
            "warm",
            "with-another-hook",
            "zero",
            "zero-by-autoscaler-tag"
        ]
    );
    assert_eq!(
        groups_with(&made, &format!("lastcall-launch-setup-{SLUG} autoscaling:EC2_INSTANCE_LAUNCHING 600 CONTINUE")),
        ["by-cloudformation", "nodes-a", "nodes-b", "untagged", "with-another-hook", "zero", "zero-by-autoscaler-tag"]
    );
    assert_eq!(moto.step(&["deliver", queue]).await, 1);
    let policy = |account: &Value| account["policies"][format!("lastcall-{SLUG}-eu-west-1")].to_string();
    let named =
        ["autoScalingGroupName/untagged", "autoScalingGroupName/zero-by-autoscaler-tag", &format!(":lastcall-{SLUG}")];
    assert_has(&policy(&made), &named);
    assert!(!policy(&made).contains("another-clusters") && !policy(&made).contains("kms:"));
    assert_has(
        &first["next_steps"].to_string(),
        &["externalPolicies", "master", first["policy_arn"].as_str().unwrap()],
    );

    for again in [all, "lastcall setup"] {
        assert_has(&cluster.run(again, 0).await.stdout, &["Nothing to change", queue]);
    }
    moto.step(&["interrupt"]).await;
    assert_has(&cluster.run(&format!("{all} --yes"), 0).await.stdout, &["Made 4 changes"]);
    assert_eq!(cluster.show().await, made);

    cluster.run(&format!("lastcall setup --queue-url {} --yes", cluster.kept_queue), 0).await;
    assert_has(&policy(&cluster.show().await), &["\"v2\"", "kms:Decrypt", "alias/notices", ":kept"]);
    moto.step(&["attach", first["policy_arn"].as_str().unwrap()]).await;
    let cluster_is_gone = "KUBECONFIG=/dev/null lastcall setup --remove --cluster shop.example.com --yes";
    cluster.run(cluster_is_gone, 3).await;
    assert_has(
        &cluster.run(&format!("{cluster_is_gone} --region eu-west-1"), 0).await.stdout,
        &["from the role nodes"],
    );
    assert_eq!(cluster.show().await, before);

    cluster.run(&format!("lastcall setup --queue-url {} --yes", cluster.kept_queue), 0).await;
    assert_has(&cluster.run("lastcall setup", 0).await.stdout, &["Nothing to change"]);
    cluster.run("lastcall setup --remove --yes", 0).await;
}

async fn the_three_commands_of_the_manual_work_as_written(cluster: &Cluster) {
    let Cluster { world, moto, machines, .. } = cluster;
    let page = include_str!("../../docs/install.md");
    let lines: Vec<&str> = page.split("```sh\n").nth(1).unwrap().lines().take_while(|line| *line != "```").collect();
    let [setup, install, check] = lines[..] else { panic!("{lines:?}") };
    assert_has(
        &cluster.run(check, 1).await.stdout,
        &[
            "FAILED   Auto Scaling group with-another-hook has only another's hook",
            "zero has no termination hook",
            "no agent runs on 8 nodes",
        ],
    );

    assert_eq!(cluster.shell(setup, "Y\r\n", &[]).await.code, 0);
    cluster.run(install, 0).await;
    until("each pod of the chart has a stand-in kubelet", async || {
        let label = ["--namespace=lastcall", "label", "pods", "--all", "--overwrite", &world.selector()];
        world.kubectl(&label).await.stdout.lines().count() == machines.len() + 2
    })
    .await;
    world.request("DELETE", "/api/v1/namespaces/lastcall/services/lastcall-gate", Value::Null).await.unwrap();
    let _gate = world.gate(world.install_webhook().await).await;
    // moto lacks the calls that complete a hook, so the agents run on the simulator.
    world.aws.account().groups.get_mut(GROUP).unwrap().tags.insert("KubernetesCluster".into(), "shop".into());
    let mut agents = Vec::new();
    for machine in machines {
        let mut command = world.command(Some(machine)).await;
        command.args(["run", "--namespace=lastcall", "--recheck-interval=4s"]);
        agents.push(Agent::spawn(command, &machine.node).ready().await);
    }
    world
        .deploy([
            App::deployment("web", 2),
            App::stateful_set("single", 1),
            App::stateful_set("store", 3),
            App::stateful_set("pinned", 2).budget(json!({"maxUnavailable": 0})),
        ])
        .await;
    let found = [
        "8 nodes with an agent",
        "9 Auto Scaling groups will wait",
        "the API server reaches it",
        "their AWS calls are allowed",
        "1 app would block a drain that has no deadline: StatefulSet pinned",
        "1 app would have no ready pod for a while: StatefulSet single",
        "1 app would be a replica short for a while: StatefulSet store",
    ];
    let checked = cluster.shell(check, "", &[]).await;
    assert_has(&checked.stdout, &found);
    assert!(!checked.stdout.contains("Deployment web"), "{checked:#?}");
    assert_eq!(checked.code, 0, "{checked:#?}");

    moto.step(&["add_group", "added.later"]).await;
    let later = Group { tags: [("eks:cluster-name".into(), "shop".into())].into(), ..Group::default() };
    world.aws.account().groups.extend([("added.later".into(), later), ("strangers".into(), Group::default())]);
    let alerting = async || {
        let metrics = agents[0].get("/metrics").await.1;
        metrics.lines().filter(|line| line.starts_with("lastcall_auto_scaling_group_without_hook")).collect::<String>()
    };
    let wanted = r#"lastcall_auto_scaling_group_without_hook{name="added.later"} 1"#;
    until("the alert's metric names the new group", async || alerting().await == wanted).await;
    assert_has(&cluster.run(check, 1).await.stdout, &["added.later has no termination hook"]);
    let again = cluster.run("lastcall setup --queue --yes --output json", 0).await.json();
    world.aws.account().add_group("added.later", vec![Hook::new("lastcall", 300)]);
    until("the metric is clear", async || alerting().await.is_empty()).await;
    // The webhook was changed above to reach loopback.
    world.request("DELETE", sandbox::gate::WEBHOOK, Value::Null).await.unwrap();
    world.request("DELETE", "/api/v1/namespaces/lastcall/services/lastcall-gate", Value::Null).await.unwrap();
    cluster.run(again["next_steps"][1]["how"].as_str().unwrap(), 0).await;
    let queue = again["values"]["queueUrl"].as_str().unwrap();
    assert_has(&world.get("/apis/apps/v1/namespaces/lastcall/daemonsets/lastcall").await.to_string(), &[queue]);

    moto.step(&["disown", queue]).await;
    assert_has(&cluster.run("lastcall setup --queue --yes", 2).await.stderr, &["setup did not make it"]);
    assert_has(&cluster.run("lastcall setup --remove --yes", 0).await.stdout, &["stays, since setup did not make it"]);
    assert_has(&cluster.show().await["queues"].to_string(), &[SLUG]);
}
