//! One scenario's share of a control plane, with its own nodes, namespace and AWS account.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures::{StreamExt, future};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, GroupVersion};
use kube::{Api, Client, Config};
use serde_json::{Value, json};

use tokio::process::Command;

use tokio::task::JoinSet;

use crate::aws::{self, Aws, Balancer};
use crate::control_plane::CHART_VALUES;
use crate::kubelet::{self, Extremes, PodRecord, Records};
use crate::{Agent, App, Behaviour, ControlPlane, Proxy, Run, attacher, balancer_controller, eventually, until};

pub(crate) const LABEL: &str = "sandbox/world";
const RBAC: &str = "rbac.authorization.k8s.io";

pub struct World {
    /// Also its namespace.
    pub name: String,
    pub aws: Aws,
    pub plane: Arc<ControlPlane>,
    /// The service account that agents run as: the chart's, unless a scenario makes another.
    pub account: (String, String),
    /// Of the agents and commands that are started from now on.
    pub binary: PathBuf,
    client: Client,
    records: Arc<Mutex<Records>>,
    api: Proxy,
    tasks: Mutex<JoinSet<()>>,
}

/// An instance, and the name of its Node.
#[derive(Clone, Debug)]
pub struct Machine {
    pub node: String,
    pub id: String,
}

fn unique() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl World {
    /// Its account has the Auto Scaling group `workers`, with the hook `lastcall`.
    pub async fn new(plane: Arc<ControlPlane>, binary: &Path) -> Self {
        let world = Self {
            name: format!("w{}", unique()),
            aws: Aws::start("127.0.0.1:0").await,
            account: ("lastcall".into(), "lastcall".into()),
            binary: binary.to_owned(),
            client: connect(Kubeconfig::read_from(plane.admin_kubeconfig()).unwrap()).await,
            records: Arc::default(),
            api: Proxy::start(plane.port).await,
            tasks: Mutex::default(),
            plane,
        };

        world.spawn(kubelet::run(world.client.clone(), world.selector(), world.records.clone()));
        world.aws.account().add_group(aws::GROUP, vec![aws::Hook::new("lastcall", 300)]);
        world.namespace(&world.name).await;
        world.grant("Role", "lastcall", shipped_rules("Role")).await;
        world
    }

    /// Runs a task for as long as the world lasts.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().unwrap().spawn(task);
    }

    /// Selects this world's nodes and pods.
    pub fn selector(&self) -> String {
        format!("{LABEL}={}", self.name)
    }

    pub fn set_api_reachable(&self, is_open: bool) {
        self.api.behave(if is_open { Behaviour::Forward } else { Behaviour::Reset });
    }

    /// One request as an administrator. `{ns}` in the path is this world's namespace.
    pub async fn request(&self, method: &str, path: &str, body: Value) -> Result<Value, kube::Error> {
        request(&self.client, method, &path.replace("{ns}", &self.name), body).await
    }

    pub async fn client_with(&self, token: &str) -> Client {
        connect(Kubeconfig::from_yaml(&self.plane.kubeconfig(self.plane.port, token, &self.name)).unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request("GET", path, Value::Null).await.unwrap()
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        self.request("PATCH", path, patch).await.unwrap();
    }

    /// Creates an object in this world's namespace, or in the one that it names. `""` is for the cluster's own.
    pub async fn create(&self, object: Value) -> Value {
        let version: GroupVersion = object["apiVersion"].as_str().unwrap().parse().unwrap();
        let resource = ApiResource::from_gvk(&version.with_kind(object["kind"].as_str().unwrap()));
        let namespace =
            Some(object["metadata"]["namespace"].as_str().unwrap_or(&self.name)).filter(|name| !name.is_empty());
        let path = <kube::core::DynamicObject as kube::Resource>::url_path(&resource, namespace);
        self.request("POST", &path, object).await.unwrap()
    }

    pub async fn namespace(&self, name: &str) {
        self.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "namespace": ""}}))
            .await;
    }

    async fn grant(&self, kind: &str, name: &str, rules: Vec<Value>) {
        let metadata = json!({"name": name, "namespace": if kind == "Role" { &self.name } else { "" }});
        let subjects = [json!({"kind": "ServiceAccount", "namespace": self.account.0, "name": self.account.1})];
        let (version, role) = (format!("{RBAC}/v1"), json!({"apiGroup": RBAC, "kind": kind, "name": name}));
        self.create(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules})).await;
        self.create(json!({"apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata, "roleRef": role, "subjects": subjects})).await;
    }

    /// Agents started from now on have the shipped rights, but none on `resource`.
    pub async fn withhold(&mut self, resource: &str) {
        self.withhold_verb(resource, None).await;
    }

    pub async fn withhold_verb(&mut self, resource: &str, verb: Option<&str>) {
        self.account = (self.name.clone(), "restricted".into());
        self.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": self.account.1}})).await;
        for kind in ["Role", "ClusterRole"] {
            let mut rules = shipped_rules(kind);
            let mut rest: Vec<Value> = rules.clone();
            rest.retain_mut(|rule| {
                let applies = rule["resources"].as_array().unwrap().contains(&json!(resource));
                rule["resources"] = json!([resource]);
                rule["verbs"].as_array_mut().unwrap().retain(|name| verb.is_some_and(|verb| name != verb));
                applies && rule["verbs"] != json!([])
            });
            rules.iter_mut().for_each(|rule| rule["resources"].as_array_mut().unwrap().retain(|name| name != resource));
            rules.retain(|rule| rule["resources"] != json!([]));
            self.grant(kind, &format!("{}-restricted", self.name), [rules, rest].concat()).await;
        }
    }

    /// Gives back what `withhold` took.
    pub async fn restore_rights(&self) {
        for kind in ["Role", "ClusterRole"] {
            self.grant(kind, &format!("{}-restored", self.name), shipped_rules(kind)).await;
        }
    }

    /// An instance in `workers` whose kubelet has not joined.
    pub fn launch(&self, name: &str) -> Machine {
        let machine = Machine { node: format!("{}-{name}", self.name), id: format!("i-{:017x}", unique()) };
        self.aws.account().add_instance(&machine.id, &machine.node, Some(aws::GROUP));
        machine
    }

    pub async fn join(&self, machine: &Machine) {
        let labels = json!({LABEL: self.name, "kubernetes.io/hostname": machine.node, "topology.kubernetes.io/region": aws::REGION});
        let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        let room = json!({"cpu": "64", "memory": "256Gi", "pods": "500"});
        self.create(json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": machine.node, "namespace": "", "labels": labels, "annotations": annotations},
            "spec": {"providerID": format!("aws:///{}a/{}", aws::REGION, machine.id)},
            "status": {"capacity": room, "allocatable": room, "conditions": [kubelet::condition("Ready", true)], "nodeInfo": {"bootID": "first"}},
        }))
        .await;
    }

    pub async fn machine(&self, name: &str) -> Machine {
        let machine = self.launch(name);
        self.join(&machine).await;
        machine
    }

    pub async fn machine_in(&self, name: &str, zone: &str) -> Machine {
        let machine = self.machine(name).await;
        self.patch_node(&machine, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}})).await;
        machine
    }

    /// Adds a custom resource with no schema to the cluster.
    pub async fn define(&self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        });
        let metadata = json!({"name": format!("{plural}.{group}"), "namespace": ""});
        self.create(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})).await;
        let path = format!("/apis/{group}/{version}/{plural}");
        until(&format!("{plural} are served"), async || self.request("GET", &path, Value::Null).await.is_ok()).await;
    }

    /// Adds a ResourceQuota, named after its one resource, and waits until it shows that much as used.
    pub async fn quota(&self, resource: &str, hard: &str, used: &str) {
        let (metadata, spec) = (json!({"name": resource}), json!({"hard": {resource: hard}}));
        self.create(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": spec})).await;
        let path = format!("/api/v1/namespaces/{{ns}}/resourcequotas/{resource}");
        until("the quota is counted", async || self.get(&path).await["status"]["used"][resource] == used).await;
    }

    pub async fn machines(&self, count: usize) -> Vec<Machine> {
        futures::stream::iter(0..count)
            .map(async |index| self.machine(&format!("n{index}")).await)
            .buffered(8)
            .collect()
            .await
    }

    pub async fn node(&self, machine: &Machine) -> Value {
        self.get(&format!("/api/v1/nodes/{}", machine.node)).await
    }

    pub async fn patch_node(&self, machine: &Machine, patch: Value) {
        self.patch(&format!("/api/v1/nodes/{}", machine.node), patch).await;
    }

    /// Creates the apps.
    pub async fn apply(&self, apps: impl IntoIterator<Item = App>) {
        let apps: Vec<App> = apps.into_iter().collect();
        let create = async |app: &App| {
            for mut object in app.objects(&self.name) {
                object["metadata"]["namespace"] = json!(app.namespace.as_ref().unwrap_or(&self.name));
                self.create(object).await;
            }
        };
        futures::stream::iter(&apps).map(create).buffer_unordered(8).for_each(|()| future::ready(())).await;
    }

    /// Creates the apps, and waits until they are whole and their budgets and Services have noticed.
    pub async fn deploy(&self, apps: impl IntoIterator<Item = App>) {
        let apps: Vec<App> = apps.into_iter().collect();
        self.apply(apps.clone()).await;
        for app in &apps {
            until(&format!("{} is ready", app.name), async || {
                let ready = self.pods(&app.name).iter().filter(|pod| pod.first_ready.is_some()).count();
                self.forget_extremes(&app.name);
                ready >= app.replicas
            })
            .await;
        }
        until("the budgets have counted their pods", async || {
            let budgets = self.get("/apis/policy/v1/namespaces/{ns}/poddisruptionbudgets").await;
            // When a pod that has several budgets changes, Kubernetes recounts only one of them.
            let mut counted = BTreeMap::new();
            for budget in budgets["items"].as_array().unwrap() {
                let app = budget["spec"]["selector"]["matchLabels"]["app"].as_str().unwrap();
                let ready = self.records.lock().unwrap().count(app).fewest_ready;
                *counted.entry(app).or_insert(false) |= budget["status"]["currentHealthy"] == ready;
            }
            counted.into_values().all(|is_counted| is_counted)
        })
        .await;
        for app in apps.iter().filter(|app| app.has_service()) {
            until(&format!("{} has its endpoints", app.name), async || self.ready_endpoints(app).await >= app.replicas)
                .await;
        }
    }

    async fn ready_endpoints(&self, app: &App) -> usize {
        let (namespace, name) = (app.namespace.as_ref().unwrap_or(&self.name), &app.name);
        let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        let slices = self.get(&format!("{slices}?labelSelector=kubernetes.io/service-name%3D{name}")).await;
        let endpoints = slices["items"].as_array().unwrap().iter().filter_map(|slice| slice["endpoints"].as_array());
        endpoints.flatten().filter(|endpoint| endpoint["conditions"]["ready"] == true).count()
    }

    /// A CSI volume and its claim. It detaches in `detach`, or never.
    pub async fn volume(&self, name: &str, detach: Option<Duration>) {
        let volume = format!("{}-{name}", self.name);
        let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
        let spec = json!({"capacity": size, "accessModes": modes, "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": format!("vol-{volume}")}});
        self.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume, "namespace": ""}, "spec": spec})).await;
        let spec = json!({"volumeName": volume, "accessModes": modes, "resources": {"requests": size}});
        self.create(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}),
        )
        .await;
        self.spawn(attacher::run(self.client.clone(), volume, detach));
    }

    /// Makes an app's pods the targets of a group of its name. The cluster must have TargetGroupBindings.
    pub async fn bind(&self, app: &str, balancer: Balancer, lag: Duration) {
        self.bind_in("elbv2.k8s.aws/v1beta1", app, balancer, lag).await;
    }

    pub async fn bind_in(&self, api: &str, app: &str, balancer: Balancer, lag: Duration) {
        let spec =
            json!({"targetType": "ip", "targetGroupARN": balancer.arn(), "serviceRef": {"name": app, "port": 80}});
        self.aws.account().add_balancer(balancer);
        self.create(json!({"apiVersion": api, "kind": "TargetGroupBinding", "metadata": {"name": app}, "spec": spec}))
            .await;
        let pods = Api::namespaced(self.client.clone(), &self.name);
        self.spawn(balancer_controller::run(pods, self.records.clone(), self.aws.clone(), app.to_owned(), lag));
    }

    /// Comes last in a scenario with TargetGroupBindings, since every agent that starts later would try their groups.
    pub async fn unbind(&self) {
        for api in ["elbv2.k8s.aws/v1beta1", "eks.amazonaws.com/v1"] {
            let path = format!("/apis/{api}/namespaces/{{ns}}/targetgroupbindings");
            self.request("DELETE", &path, Value::Null).await.unwrap();
        }
    }

    /// Every pod that the app has had, or that any app has had for `""`.
    pub fn pods(&self, app: &str) -> Vec<PodRecord> {
        self.records.lock().unwrap().pods.values().filter(|pod| app.is_empty() || pod.app == app).cloned().collect()
    }

    pub fn records(&self) -> Arc<Mutex<Records>> {
        self.records.clone()
    }

    pub fn pods_on(&self, machine: &Machine, app: &str) -> Vec<PodRecord> {
        self.pods(app).into_iter().filter(|pod| pod.node.as_ref() == Some(&machine.node)).collect()
    }

    /// The app's extremes count from now.
    pub fn forget_extremes(&self, app: &str) {
        let mut records = self.records.lock().unwrap();
        let now = records.count(app);
        records.extremes.insert(app.to_owned(), now);
    }

    /// The apps' pods have extremes under this name too, from now.
    pub fn count_together(&self, team: &str, apps: &[&str]) {
        self.records.lock().unwrap().teams.extend(apps.iter().map(|app| (app.to_string(), team.to_owned())));
        self.forget_extremes(team);
    }

    pub fn extremes(&self, app: &str) -> Extremes {
        self.records.lock().unwrap().extremes[app]
    }

    /// Waits until none of the app's pods is left on the node, and returns when the last one went.
    pub async fn emptied(&self, machine: &Machine, app: &str) -> Instant {
        let last = async || {
            self.pods_on(machine, app).iter().map(|pod| pod.gone).collect::<Option<Vec<_>>>()?.into_iter().max()
        };
        eventually(&format!("{} is rid of the pods of '{app}'", machine.node), last).await
    }

    /// Waits until our hook is completed, and returns when that was.
    pub async fn completed(&self, machine: &Machine) -> Instant {
        eventually(&format!("{}'s hook is completed", machine.node), async || {
            self.aws.account().instance(&machine.id).completed.get("lastcall").copied()
        })
        .await
    }

    /// The binary, as on `machine` or else as on an administrator's laptop.
    pub async fn command(&self, machine: Option<&Machine>) -> Command {
        let token = match machine {
            Some(machine) => self.token(machine).await,
            None => self.plane.token_of("admin"),
        };
        let mut command = self.bare_command(self.api.port, &token, &self.name);
        // Other worlds' agents share the control plane, and a command would find them too.
        command.envs(machine.is_none().then_some(("LASTCALL_NAMESPACE", &self.name)));
        command
            .env("AWS_ACCESS_KEY_ID", "sandbox")
            .env("AWS_SECRET_ACCESS_KEY", "sandbox")
            .env("AWS_ENDPOINT_URL", &self.aws.url);
        command
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", self.aws.imds_url(machine.map_or("none", |machine| &machine.id)));
        command
    }

    /// The binary, with a kubeconfig and nothing else.
    pub(crate) fn bare_command(&self, port: u16, token: &str, namespace: &str) -> Command {
        let (folder, mut command) = (&self.plane.folder, Command::new(&self.binary));
        let kubeconfig = folder.join(format!("kubeconfig-{}", unique()));
        std::fs::write(&kubeconfig, self.plane.kubeconfig(port, token, namespace)).unwrap();
        command.env_clear().current_dir(folder).env("HOME", folder).env("KUBECONFIG", kubeconfig);
        command
    }

    /// Bound to the Node where there is one, so that it names that Node as a pod's token would.
    pub async fn token(&self, machine: &Machine) -> String {
        let path = format!("/api/v1/namespaces/{}/serviceaccounts/{}/token", self.account.0, self.account.1);
        let ask = async |spec: Value| self.request("POST", &path, json!({"spec": spec})).await;
        let answer =
            match ask(json!({"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": machine.node}})).await {
                Ok(answer) => answer,
                Err(_) => ask(json!({})).await.unwrap(),
            };
        answer["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Starts an agent without waiting for it.
    pub async fn start_agent(&self, machine: &Machine, flags: &[&str]) -> Agent {
        let mut command = self.command(Some(machine)).await;
        command.arg("run").args(flags);
        Agent::spawn(command, &machine.node)
    }

    pub async fn agent(&self, machine: &Machine, flags: &[&str]) -> Agent {
        self.start_agent(machine, flags).await.ready().await
    }

    pub async fn agents(&self, machines: &[Machine], flags: &[&str]) -> Vec<Agent> {
        futures::stream::iter(machines).map(|machine| self.agent(machine, flags)).buffered(4).collect().await
    }

    /// Runs a command as an administrator.
    pub async fn lastcall(&self, arguments: &[&str]) -> Run {
        Run::of(self.command(None).await.args(arguments)).await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Run {
        Run::of(Command::from(self.plane.kubectl()).args(arguments)).await
    }
}

fn shipped_rules(kind: &str) -> Vec<Value> {
    static CHART: OnceLock<Vec<Value>> = OnceLock::new();
    let mut objects = CHART.get_or_init(|| ControlPlane::chart(CHART_VALUES)).iter();
    let role = objects.find(|object| object["kind"] == kind && object["metadata"]["name"] == "lastcall").unwrap();
    role["rules"].as_array().unwrap().clone()
}

async fn connect(kubeconfig: Kubeconfig) -> Client {
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
    (config.proxy_url, config.default_retry) = (None, false);
    Client::try_from(config).unwrap()
}

/// A PATCH is a strategic merge.
pub async fn request(client: &Client, method: &str, path: &str, body: Value) -> Result<Value, kube::Error> {
    let kind = if method == "PATCH" { "application/strategic-merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    client.request(request.body(if body.is_null() { Vec::new() } else { body.to_string().into() }).unwrap()).await
}
