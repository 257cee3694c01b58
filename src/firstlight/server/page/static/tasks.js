// What the page does with each kind of model. The server names the task.
//
// `request` takes the turns so far, of which the last has no answer yet, and the user's settings. `read` shows the
// response in a `Reply`. A task that `streams` has `stream: true` added to its request.

import { events } from "./api.js";
import { count } from "./format.js";

const RANKED = [
  "Why is the sky blue?\nBread rises because of yeast.\nAir scatters short wavelengths the most.\nThe sea is deep.",
];
const linesOf = (text) => text.split("\n").filter((line) => line.trim());

export const TASKS = {
  chat: {
    greeting: "Ready when you are",
    explanation: "Ask anything. The conversation lasts as long as this tab.",
    placeholder: "Send a message",
    examples: ["Why is the sky blue?", "Reverse a string in Python.", "List five uses for a brick."],
    streams: true,
    samples: true,
    request(turns, { system, sampling }) {
      const messages = turns.flatMap(({ text, attachments, answer }) => {
        const media = attachments.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
        const content = media.length ? [...media, ...(text ? [{ type: "text", text }] : [])] : text;
        return [{ role: "user", content }, ...(answer ? [{ role: "assistant", content: answer }] : [])];
      });
      if (system) messages.unshift({ role: "system", content: system });
      return { path: "v1/chat/completions", body: { messages, ...sampling } };
    },
    read: readStream,
  },

  complete: {
    greeting: "Start, and it continues",
    explanation: "This model has no chat template, so it goes on from your text. `--chat-template` gives it one.",
    placeholder: "The beginning of a text",
    examples: ["Once upon a time", "The three primary colours are", "def fibonacci(n):"],
    streams: true,
    samples: true,
    isPlain: true,
    request(turns, { sampling, context }) {
      const length = { max_tokens: Math.min(256, Math.ceil(context / 2)) }; // the route's own default is 16
      return { path: "v1/completions", body: { prompt: turns.at(-1).text, ...length, ...sampling } };
    },
    read: readStream,
  },

  transcribe: {
    greeting: "Speech to text",
    explanation: "Attach a recording, or drop one here.",
    placeholder: "Names or terms to expect, if you like",
    examples: [],
    streams: true,
    isPlain: true,
    needsFile: true,
    request(turns) {
      const { text, attachments } = turns.at(-1);
      const file = attachments[0]?.file ?? new File([], "recording.wav");
      return { path: "v1/audio/transcriptions", body: text ? { prompt: text } : {}, file };
    },
    read: readStream,
  },

  embed: {
    greeting: "Compare texts by meaning",
    explanation: "This model embeds. Write a text on each line, and they are ranked by their likeness to the first.",
    placeholder: "A text on each line",
    examples: RANKED,
    takesLines: true,
    request: (turns) => ({ path: "v1/embeddings", body: { input: linesOf(turns.at(-1).text) } }),
    async read(response, reply, { input }) {
      const [first, ...others] = (await response.json()).data.map((each) => each.embedding);
      const dimensions = count(first.length, "dimension");
      if (others.length) {
        const rows = others.map((vector, index) => [input[index + 1], cosine(first, vector)]);
        reply.rank(rows, `Cosine with the first line, in ${dimensions}`);
      } else {
        reply.write(`\`[${first.slice(0, 8).map((value) => value.toFixed(4)).join(", ")}, …]\` has ${dimensions}.`);
      }
    },
  },

  rerank: {
    greeting: "Rank documents",
    explanation: "This model scores pairs. Write a query on the first line, and a document on each line below it.",
    placeholder: "A query, then a document on each line",
    examples: RANKED,
    takesLines: true,
    request(turns) {
      const [query, ...documents] = linesOf(turns.at(-1).text);
      return { path: "v1/rerank", body: { query, documents } };
    },
    async read(response, reply, { documents }) {
      const { results } = await response.json();
      reply.rank(results.map((each) => [documents[each.index], each.relevance_score]), "Relevance to the first line");
    },
  },

  classify: {
    greeting: "Classify a text",
    explanation: "This model gives a text one of its labels.",
    placeholder: "A text to classify",
    examples: ["What a wonderful morning.", "The train was late again."],
    request: (turns) => ({ path: "classify", body: { input: turns.at(-1).text } }),
    async read(response, reply, _, { labels }) {
      const [{ probs }] = (await response.json()).data;
      reply.rank(probs.map((value, index) => [labels[index] ?? `Label ${index}`, value]), "Score of each label");
    },
  },
};

async function readStream(response, reply) {
  for await (const { choices: [choice], usage } of events(response)) {
    if (usage) reply.numTokens = usage.completion_tokens;
    if (!choice) continue;
    reply.think(choice.delta?.reasoning ?? "");
    reply.write(choice.delta?.content ?? choice.text ?? "");
    reply.finishReason = choice.finish_reason;
  }
}

function cosine(a, b) {
  const dot = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
  return dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
}
