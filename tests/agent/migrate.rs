//! `lastcall migrate`.

use sandbox::tools;
use tokio::process::Command;

use crate::support::*;

const QUEUE_MODE: &str = r#"
enableSqsTerminationDraining: "true"
queueURL: https://sqs.eu-west-1.amazonaws.com/111122223333/notices
awsRegion: eu-west-1
heartbeatUntil: 1800
logLevel: DEBUG
jsonLogging: true
taintNode: true
cordonOnly: false
nodeSelector: {role: control-plane}
image: {pullSecrets: [{name: registry}]}
serviceMonitor: {create: true, interval: 1m, labels: {release: prometheus}}
serviceAccount:
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/handler"}
enableSpotDraining: true
"#;

async fn migrate(file: impl AsRef<[u8]>, flags: &[&str]) -> Run {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    Run::of(Command::new(binary()).env_clear().arg("migrate").arg(saved.path()).args(flags)).await
}

/// Also requires that the chart takes them.
async fn values(file: impl AsRef<[u8]>) -> Value {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, migrate(&file, &[]).await.stdout).unwrap();
    let mut helm = std::process::Command::new(tools::kubernetes("helm"));
    tools::run(
        helm.env_clear()
            .arg("template")
            .arg(tools::checkout().join("daemonset/chart"))
            .arg("--values")
            .arg(saved.path()),
    );
    migrate(file, &["--output=json"]).await.json()["values"].take()
}

#[tokio::test]
async fn queue_modes_values_carry_over_but_for_where_its_deployment_ran() {
    let wanted = json!({
        "queueUrl": "https://sqs.eu-west-1.amazonaws.com/111122223333/notices",
        "aws": {"region": "eu-west-1"},
        "drainTimeout": "1800s",
        "logLevel": "debug",
        "logFormat": "json",
        "imagePullSecrets": [{"name": "registry"}],
        "podMonitor": {"enabled": true, "interval": "1m", "labels": {"release": "prometheus"}},
        "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/handler"}},
    });
    assert_eq!(values(QUEUE_MODE).await, wanted);
    let notes = migrate(QUEUE_MODE, &[]).await.stderr;
    for named in ["taintNode", "nodeSelector", "enableRebalanceDraining", "enableSpotDraining", "heartbeatUntil"] {
        assert!(notes.lines().any(|line| line == named), "{named} in\n{notes}");
    }
    assert!(notes.contains("as they are set: cordonOnly"), "{notes}");

    let indented = QUEUE_MODE.replace('\n', "\n    ");
    let utf_16: Vec<u8> = format!("\u{feff}{QUEUE_MODE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for same in [
        format!("\u{feff}{}", QUEUE_MODE.replace('\n', "\r\n")).into_bytes(),
        utf_16,
        format!("USER-SUPPLIED VALUES:{QUEUE_MODE}").into(),
        format!("other: {{replicas: 2}}\nhandler:{indented}").into(),
        format!("kind: Namespace\n---\nmetadata: {{name: aws-node-termination-handler}}\nspec:\n  values:{indented}")
            .into(),
    ] {
        assert_eq!(
            migrate(&same, &["--output=json"]).await.json()["values"],
            wanted,
            "{}",
            String::from_utf8_lossy(&same)
        );
    }
}

#[tokio::test]
async fn imds_modes_placement_carries_over_and_a_placeholder_is_named() {
    let file = "enableRebalanceDraining: yes\nuseHostNetwork: false\nawsRegion: ${region}\nnodeSelector: {a: b}\n\
        linuxNodeSelector: {spot: true}\nqueueURL: https://sqs.example/1/unused\nupdateStrategy: {type: OnDelete}";
    let wanted = json!({"onRebalance": "drain", "hostNetwork": false, "nodeSelector": {"spot": "true"}, "updateStrategy": {"type": "OnDelete"}});
    assert_eq!(values(file).await, wanted);
    assert!(migrate(file, &[]).await.stderr.contains("awsRegion\n    Left out"));
    assert_eq!(values("USER-SUPPLIED VALUES:\nnull\n").await, json!({}));
}

#[tokio::test]
async fn no_secret_is_copied_or_quoted() {
    let file = r#"
cordonOnly: false
webhookURL: https://hooks.example/hunter2
webhookHeaders: '{"Authorization": "hunter2"}'
webhookTemplate: '{"key": "hunter2"}'
webhookProxy: http://user:hunter2@proxy.example
awsAccessKeyID: hunter2
awsSecretAccessKey: hunter2
logLevel: hunter2
unheardOf: hunter2
podAnnotations: {agent/licence: hunter2, prometheus.io/port: 9092}
podLabels: {api-key: hunter2, team: web}
extraEnv:
  - {name: WEBHOOK_URL, value: hunter2}
  - {name: AWS_SECRET_ACCESS_KEY, value: hunter2}
  - {name: HTTPS_PROXY, value: "http://user:hunter2@proxy.example"}
  - {name: HTTP_PROXY, value: "http://proxy.example/?token=hunter2"}
  - {name: AWS_SESSION_TOKEN, valueFrom: hunter2}
  - {name: NO_PROXY, value: localhost}
"#;
    let wanted = json!({
        "webhook": {"secretName": "lastcall-webhook"},
        "podAnnotations": {"prometheus.io/port": "9742"},
        "podLabels": {"team": "web"},
        "extraEnv": [{"name": "NO_PROXY", "value": "localhost"}],
    });
    assert_eq!(values(file).await, wanted);
    for (file, flags) in [(file, &[][..]), (file, &["--output=json"]), ("webhookURL: [hunter2\nx: {", &[])] {
        assert!(!format!("{:?}", migrate(file, flags).await).contains("hunter2"));
    }
}

#[tokio::test]
async fn a_file_that_is_not_such_values_gets_a_clear_error() {
    let laughs =
        (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |all, n| all + &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    for (file, wanted) in [
        ("", "not Helm values"),
        ("just some text", "not Helm values"),
        ("image: {repository: nginx}\nreplicas: 2", "not Helm values"),
        (include_str!("../../daemonset/chart/values.yaml"), "not Helm values"),
        (include_str!("../../daemonset/lastcall.yaml"), "not Helm values"),
        ("cordonOnly: true\n  queueURL: a: b", "not valid YAML at line 2"),
        ("taintNode: true\n---\ntaintNode: false", "2 releases"),
        (&"[".repeat(100_000), "nested too deeply"),
        (&laughs, "not valid YAML"),
        (&"#".repeat(2 << 20), "which no values file is"),
    ] {
        let run = migrate(file, &[]).await;
        assert!(run.code == 2 && run.stdout.is_empty() && run.stderr.contains(wanted), "{file:.80}: {run:?}");
    }
}
