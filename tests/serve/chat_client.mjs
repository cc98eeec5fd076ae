// Drives a chat with the `ai` package's own client, and prints what it saw after each action.
import { createRequire } from "node:module";

const [modulesDirectory, api, photoUrl] = process.argv.slice(2);
const ai = createRequire(`${modulesDirectory}/`)("ai");
const headers = { "x-tenant": "acme" };
const report = {};

class Chat extends ai.AbstractChat {
  constructor(messages = []) {
    const state = {
      messages,
      status: "ready",
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
      snapshot: structuredClone,
    };
    super({
      id: "chat1",
      state,
      transport: new ai.DefaultChatTransport({ api, headers }),
      sendAutomaticallyWhen: (options) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(options),
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
        this.addToolOutput({ tool: toolName, toolCallId, output: { seen: toolName } });
      },
    });
  }
}

async function waitUntil(condition) {
  while (!condition()) {
    if (chat.error) throw chat.error;
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
}

async function loadMessages() {
  const messages = await (await fetch(`${api}/chat1`, { headers })).json();
  return ai.validateUIMessages({ messages });
}

async function record(name) {
  await waitUntil(() => chat.status === "ready" && chat.lastMessage.metadata?.status === "success");
  report[name] = structuredClone(chat.lastMessage.parts.filter((p) => p.type !== "step-start"));
}

async function answerApproval(name, approved) {
  const { approval } = chat.lastMessage.parts.find((p) => p.state === "approval-requested");
  await chat.addToolApprovalResponse({ id: approval.id, approved });
  await record(name);
}

let chat = new Chat();
const photo = { type: "file", mediaType: "image/jpeg", filename: "photo.jpg", url: photoUrl };
await chat.sendMessage({ text: "What is this?", files: [photo] });
await record("photo");
await chat.sendMessage({ text: "And?" });

chat = new Chat(await loadMessages());
const [{ id, parts }] = chat.messages;
await chat.sendMessage({ text: "Edited.", files: parts.slice(0, 1), messageId: id });
await record("edit");
await chat.regenerate();
await record("regenerate");

await chat.sendMessage({ text: "call pay" });
await answerApproval("approve", true);
await chat.sendMessage({ text: "call pay" });
chat = new Chat(await loadMessages());
await answerApproval("reject", false);
await chat.sendMessage({ text: "call helper" });
await answerApproval("subagent", true);
for (const name of ["chart", "capture"]) {
  await chat.sendMessage({ text: `call ${name}` });
  await record(name);
}

const hasPrefix = () => chat.lastMessage.parts.some((part) => part.text === "So far, ");
chat.sendMessage({ text: "slow" });
await waitUntil(hasPrefix);
await chat.stop();
chat = new Chat(await loadMessages());
chat.resumeStream();
await waitUntil(hasPrefix);
await fetch(new URL("/release", api), { method: "POST" });
await record("reconnect");

report.clientIds = chat.messages.map((message) => message.id);
report.storedIds = (await loadMessages()).map((message) => message.id);
console.log(JSON.stringify(report));
