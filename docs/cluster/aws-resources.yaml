AWSTemplateFormatVersion: "2010-09-09"
Description: The security group and the two roles that ray_cluster.yaml names.

Parameters:
  Bucket:
    Type: String
  Vpc:
    Type: AWS::EC2::VPC::Id
  SshFrom:
    Type: String
    Description: The addresses that may reach the nodes by SSH, such as 203.0.113.7/32
    AllowedPattern: '[0-9.]+/(1[6-9]|2[0-9]|3[0-2])'

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Labelmill nodes
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshFrom}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Group.GroupId
      IpProtocol: "-1"
      SourceSecurityGroupId: !GetAtt Group.GroupId

  # Everything in the bucket can be read. Only its labelmill/ prefix can be written.
  Data:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: labelmill-data
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:aws:s3:::${Bucket}
          - Effect: Allow
            Action: s3:GetObject
            Resource: !Sub arn:aws:s3:::${Bucket}/*
          - Effect: Allow
            Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:aws:s3:::${Bucket}/labelmill/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: labelmill-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref Data]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: labelmill-worker
      Roles: [!Ref WorkerRole]

  # The head can also start workers, and can tag and end this cluster's nodes only.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: labelmill-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [!Ref Data]
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {"ec2:ResourceTag/ray-cluster-name": labelmill}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: labelmill-head
      Roles: [!Ref HeadRole]

Outputs:
  SecurityGroupId:
    Value: !GetAtt Group.GroupId
