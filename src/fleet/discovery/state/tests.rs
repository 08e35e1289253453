use super::*;

fn group(index: usize) -> TargetGroup {
    TargetGroup(format!(
        "arn:aws:elasticloadbalancing:ap-southeast-2:111122223333:targetgroup/k8s-{index:028}/0123456789abcdef"
    ))
}

fn instance(index: usize) -> String {
    format!("i-{index:017x}")
}

/// An account whose first `holding` groups hold every instance, on a virtual clock.
struct Account {
    groups: usize,
    holding: usize,
    state: DiscoveryState,
    requests: BTreeMap<String, Request>,
    now: Time,
    steps: Vec<Read>,
}

impl Account {
    fn new(groups: usize, holding: usize) -> Self {
        let now = Time::parse("2031-03-04T10:00:00.123456789Z").unwrap();
        Self {
            groups,
            holding,
            state: DiscoveryState::new(Scope::default()),
            requests: BTreeMap::new(),
            now,
            steps: Vec::new(),
        }
    }

    fn join(&mut self, index: usize) {
        self.requests.insert(instance(index), Request { posted: self.now, ..Request::default() });
    }

    fn tick(&mut self) {
        self.state.admit(&self.requests, self.now);
        for step in self.state.next_reads(8, self.now) {
            let reading = match &step {
                Read::List { classic: true } => Reading::Listed(Vec::new(), 1),
                Read::List { .. } => {
                    let listed = (0..self.groups).map(|index| GroupSummary {
                        group: group(index),
                        vpc: None,
                        holds: TargetType::Instances,
                        network: false,
                    });
                    Reading::Listed(listed.collect(), 1)
                }
                Read::Delay(_) => Reading::Delay(seconds(300)),
                Read::Targets(read) => {
                    let members = self.requests.keys().filter(|_| *read < group(self.holding));
                    let target = |id: &String| Target { id: id.clone(), port: Some(31000), ..Target::default() };
                    Reading::Targets(
                        members.map(|id| TargetHealth { target: target(id), health: Health::Serving }).collect(),
                    )
                }
            };
            self.state.record(step.clone(), reading, &BTreeSet::new(), self.now, 0.5);
            self.steps.push(step);
        }
        self.now = self.now + seconds(1);
    }

    fn serve(&mut self, index: usize) {
        for _ in 0..2000 {
            self.tick();
            if self.state.served().contains(&instance(index)) {
                return;
            }
        }
        panic!("never served");
    }
}

#[test]
fn a_latecomer_has_every_group_read_again_with_the_known_ones_first() {
    let mut account = Account::new(100, 3);
    account.join(0);
    account.serve(0);
    account.steps.clear();
    account.join(1);
    account.serve(1);
    let read: Vec<_> = account.steps.iter().filter(|step| matches!(step, Read::Targets(_))).cloned().collect();
    assert_eq!(read.len(), 100);
    assert_eq!(read[..3], [0, 1, 2].map(|index| Read::Targets(group(index))));
}

#[test]
fn a_stream_of_newcomers_does_not_starve_the_first_client() {
    let mut account = Account::new(100, 20);
    let served_after = (0..300).find(|index| {
        account.join(*index);
        account.tick();
        account.state.served().contains(&instance(0))
    });
    assert!(served_after.is_some());
}

#[test]
fn the_quota_of_groups_with_many_nodes_fits_in_a_config_map() {
    let mut account = Account::new(3000, 100);
    account.join(0);
    account.serve(0);
    (1..1000).for_each(|index| account.join(index));
    account.serve(1);
    let size =
        serde_json::to_string(&account.state).unwrap().len() + serde_json::to_string(&account.requests).unwrap().len();
    assert!(size < 1 << 20, "{size} bytes");
}
