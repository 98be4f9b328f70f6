// The fields that the console reads of the API's answers. This file is not served.

export interface Sandbox {
  sandboxID: string;
  parentID: string | null;
  state: "running" | "paused";
  templateID: string;
  workerID: string;
  workerSilent: boolean;
  metadata: Record<string, string>;
  startedAt: string;
  endAt: string;
  expiresAt: string | null;
  cpuCount: number;
  memoryMB: number;
  diskSizeMB: number;
  pausedBecause: string | null;
  lifecycle: { onTimeout: "kill" | "pause" };
  envdAccessToken?: string;
}

export interface Line {
  at: string;
  kind: "lifecycle" | "console" | "command";
  event?: string | null;
  text: string;
  sandboxID: string;
  parentID: string | null;
  workerID: string;
  epoch: number;
  requestID: string | null;
  durationMs: number | null;
  exitCode: number | null;
}

export interface Story {
  lines: Line[];
  omitted: number;
  unreachable: string[];
}

export interface Usage {
  team?: string;
  vcpuSeconds: number;
  memoryMiBSeconds: number;
  storedBytes: number;
}

/** Every field is null while the sandbox's worker has given no measurement. */
export interface SandboxMemory {
  usedBytes: number | null;
  sharedBytes: number | null;
  spilledBytes: number | null;
  shrunk: boolean | null;
  waiting: string | null;
}

export interface Reading {
  timestamp: string;
  cpuUsedPct: number;
  memUsed: number;
  memTotal: number;
  diskUsed: number;
  diskTotal: number;
}

export interface Tree {
  sandboxes: { sandboxID: string; parentID: string | null; state: string }[];
}

export interface Snapshot {
  snapshotID: string;
  names: string[];
  sandboxID: string;
  createdAt: string;
  expiresAt: string | null;
  memory: boolean;
  exclusiveBytes: number;
}

export interface Checkpoint {
  snapshotID: string;
  createdAt: string;
  command: string;
}

export interface Team {
  name: string;
  quotas: { storedBytes: number | null; snapshots: number | null };
  usage: { storedBytes: number };
}

export interface Resources {
  vcpus: number;
  memoryMiB: number;
}

export interface WorkerMemory {
  budgetBytes: number;
  usedBytes: number;
  sharedBytes: number;
  spilledBytes: number;
}

export interface Worker {
  name: string;
  state: "answering" | "silent";
  draining: boolean;
  refusing: string | null;
  sandboxes: number;
  capacity: Resources;
  reserved: Resources;
  memory: WorkerMemory | null;
  vmm: string;
}

export interface Control {
  id: number | null;
  address: string | null;
  role: string | null;
  reachable: boolean;
  trouble: string | null;
  appliedIndex: number | null;
  lag: number | null;
}

export interface Region {
  clusterID: string | null;
  leader: number | null;
  controls: Control[];
  workers: Worker[];
}

export interface Start {
  at: string;
  kind: "create" | "fork" | "resume";
  placement: "same-host" | "other-host" | null;
  totalMs: number;
  waitMs: number;
  restoreMs: number;
  handshakeMs: number;
}
