// Runs Jenkinsfiles with stand-ins for Jenkins's steps, which ask pipelines.py to do the work.
import groovy.json.JsonOutput
import groovy.json.JsonSlurper

def input = System.in.newReader('UTF-8')
def tell = { List message -> println JsonOutput.toJson(message); System.out.flush() }
def ask = { Object... message ->
  tell(message as List)
  if (input.readLine() != 'true') { throw new IOException('the step failed') }
}

for (String line = input.readLine(); line; line = input.readLine()) {
  def request = new JsonSlurper().parseText(line)
  def env = new HashMap(request.env)
  def within = { Map more, Closure body ->
    def before = new HashMap(env)
    env.putAll(more)
    try { body() } finally { env.clear(); env.putAll(before) }
  }
  def name = ''
  def steps = [
    env: env,
    scm: 'scm',
    stage: { String title, Closure body -> name = title; body() },
    node: { String label, Closure body -> ask('node', name, label); body() },
    timeout: { Map limit, Closure body -> ask('timeout', limit.time); body() },
    deleteDir: { -> },
    checkout: { source -> ask('checkout') },
    sh: { String script -> ask('sh', script, env) },
    string: { Map binding -> binding },
    withCredentials: { List bindings, Closure body ->
      within(bindings.collectEntries { [it.variable, request.secrets[it.credentialsId]] }, body)
    },
    withEnv: { List pairs, Closure body ->
      within(pairs.collectEntries { it.split('=', 2) as List }, body)
    },
    stash: { Map options -> ask('stash', options.name, options.includes) },
    unstash: { String key -> ask('unstash', key) },
    archiveArtifacts: { Map options -> },
    parallel: { Map branches ->
      def failures = []
      branches.each { title, body ->
        name = title
        try { body() } catch (IOException failure) { failures.add(failure) }
      }
      if (failures) { throw failures[0] }
    },
  ]
  try {
    new GroovyShell(new Binding(steps)).evaluate(request.text)
    tell(['end', ''])
  } catch (IOException failure) {
    tell(['end', ''])
  } catch (Throwable error) {
    tell(['end', error.toString()])
  }
}
