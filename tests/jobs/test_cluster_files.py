"""ray_cluster.yaml and the files beside the cluster's documentation, against Ray's schema and moto."""

import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import boto3
import pytest
import servers
import yaml
from labelmill.jobs.cli import app
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]
LAUNCH = """
import json, sys, yaml
from ray.autoscaler._private import commands, providers, util
config = yaml.safe_load(open(sys.argv[1]))
util.validate_config(util.prepare_config(config))
config = commands._bootstrap_config(config, no_config_cache=True)
provider = providers._get_node_provider(config["provider"], config["cluster_name"])
for name, kind in config["available_node_types"].items():
    provider.create_node(kind["node_config"], {"ray-user-node-type": name}, 1)
print(json.dumps(config))
"""


@pytest.mark.slow
def test_the_aws_cluster_launches_against_moto(tmp_path):
    with servers.s3_server(tmp_path, moto=True) as port:
        endpoint = f"http://127.0.0.1:{port}"
        ec2, stacks, iam = (boto3.client(name, endpoint_url=endpoint) for name in ("ec2", "cloudformation", "iam"))
        values = {"Bucket": "photos", "Vpc": ec2.describe_vpcs()["Vpcs"][0]["VpcId"], "SshFrom": "203.0.113.7/32"}
        stacks.create_stack(
            StackName="labelmill",
            TemplateBody=(ROOT / "docs/cluster/aws-resources.yaml").read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in values.items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        group = stacks.describe_stacks(StackName="labelmill")["Stacks"][0]["Outputs"][0]["OutputValue"]
        image = ec2.describe_images()["Images"][0]["ImageId"]
        text = (ROOT / "ray_cluster.yaml").read_text().replace("sg-FILL-IN", group).replace("ami-FILL-IN", image)
        (tmp_path / "cluster.yaml").write_text(text)
        (tmp_path / "dist").mkdir()
        environment = os.environ | {"HOME": str(tmp_path), "AWS_ENDPOINT_URL": endpoint, "RAY_USAGE_STATS_ENABLED": "0"}
        output = subprocess.check_output([sys.executable, "-c", LAUNCH, "cluster.yaml"], cwd=tmp_path, env=environment)

        config = json.loads(output.splitlines()[-1])
        commands = " ".join(line for key, lines in config.items() if key.endswith("_commands") for line in lines)
        assert (config["auth_mode"], "0.0.0.0" in commands, "ray-wheels" in commands) == ("token", False, False)
        nodes = [node for found in ec2.describe_instances()["Reservations"] for node in found["Instances"]]
        assert [[own["GroupId"] for own in node["SecurityGroups"]] for node in nodes] == [[group]] * 3
        assert sorted(node.get("InstanceLifecycle", "") for node in nodes) == ["", "spot", "spot"]
        rules = [rule for found in ec2.describe_security_groups()["SecurityGroups"] for rule in found["IpPermissions"]]
        assert [(rule["ToPort"], block["CidrIp"]) for rule in rules for block in rule["IpRanges"]] == [
            (22, "203.0.113.7/32")
        ]
        assert sorted(role["RoleName"] for role in iam.list_roles()["Roles"]) == ["labelmill-head", "labelmill-worker"]
        assert iam.list_role_policies(RoleName="labelmill-worker")["PolicyNames"] == []


def test_the_kuberay_job_names_a_real_command_and_the_locked_ray(monkeypatch):
    spec = yaml.safe_load((ROOT / "docs/cluster/rayjob.yaml").read_text())["spec"]
    monkeypatch.setattr("labelmill.jobs.label", lambda *paths, **options: options, raising=False)
    done = CliRunner().invoke(app, [*shlex.split(spec["entrypoint"])[1:], "--json"])
    assert json.loads(done.stdout)["workers"] == 8
    assert spec["rayClusterSpec"]["rayVersion"] == version("ray")
